/*
 * long_names LIBRARY NODES [old-glue]
 *
 * A launcher without Slurm, on a cluster of 7,000 nodes whose names do not fold. It starts a step on the first NODES
 * of them, and prints the length of the longest value that the library puts in the step's environment.
 * An old glue's struct ends before the step's node list.
 */
#include <dlfcn.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fenceline.h"

enum { SWITCHES = 70, NODES_ON_A_SWITCH = 100 };

static void log_line(enum fenceline_log_level level, const char *line)
{
	if (level == FENCELINE_LOG_ERROR)
		warnx("fenceline: %s", line);
}

static void measure(void *context, const char *name, const char *value)
{
	size_t *longest = context;

	if (value && strlen(value) > *longest)
		*longest = strlen(value);
}

static char *host_list(int first, int count)
{
	char *list;
	size_t length;
	FILE *stream = open_memstream(&list, &length);

	if (!stream)
		err(1, "open_memstream");
	for (int node = first; node < first + count; node++)
		fprintf(stream, "%snode-%05d-in-a-rack", node == first ? "" : ",", node);
	fclose(stream);
	return list;
}

int main(int argc, char **argv)
{
	const char *switches[SWITCHES + 1] = {0};
	const fenceline_host host = {sizeof host, log_line};
	__typeof__(fenceline_launcher_start) *start;
	size_t longest = 0;
	void *library;

	if (argc < 3)
		errx(2, "usage: long_names LIBRARY NODES [old-glue]");
	if (!(library = dlopen(argv[1], RTLD_NOW)) || !(start = dlsym(library, "fenceline_launcher_start")))
		errx(1, "%s", dlerror());
	for (int i = 0; i < SWITCHES; i++)
		switches[i] = host_list(i * NODES_ON_A_SWITCH, NODES_ON_A_SWITCH);
	const fenceline_launch launch = {
		.size = argc > 3 ? offsetof(fenceline_launch, node_list) : sizeof launch,
		.job_id = 1,
		.detached = true,
		.switches = switches,
		.node_list = host_list(0, atoi(argv[2])),
	};

	if (!start(&host, &launch, (fenceline_environment){.context = &longest, .set = measure}))
		errx(1, "the launch failed");
	printf("%zu\n", longest);
}
