/*
 * large_step LIBRARY DIRECTORY PROGRAM...
 *
 * A host without Slurm. It serves the last node of a step of 100,000 ranks, prints the time in ms
 * that describing the step took, and runs PROGRAM as the last rank. The other nodes never answer.
 * SLURM_PMIX_STORE is passed on to the step.
 */
#include <dlfcn.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "fenceline.h"

enum { NODES = 1000, RANKS_ON_A_NODE = 100, RANKS = NODES * RANKS_ON_A_NODE, MOST_VARIABLES = 16 };

#define ENTRY(name) ((__typeof__(&name))entry(#name))

static void *library;
static _Atomic pid_t last_rank;
static const char *job_environment[MOST_VARIABLES + 1];

static void *entry(const char *name)
{
	void *found = dlsym(library, name);
	if (!found)
		errx(1, "%s", dlerror());
	return found;
}

static void log_line(enum fenceline_log_level level, const char *line)
{
	if (level == FENCELINE_LOG_ERROR)
		warnx("%s", line);
}

static bool node_address(const char *node, char *address, size_t capacity)
{
	return false;
}

static enum fenceline_forward_result forward(const char *node, const char *name, const uint8_t *data, size_t length)
{
	sleep(3600);
	return FENCELINE_UNREACHABLE;
}

static fenceline_task_record task(uint32_t rank)
{
	return (fenceline_task_record){.pid = rank == RANKS - 1 ? last_rank : 0};
}

static void kill_step(void)
{
	errx(1, "the library ended the step");
}

static bool step_is_over(void)
{
	return false;
}

static void set_for_job(void *context, const char *name, const char *value)
{
	static size_t count;
	char *assignment;

	if (count == MOST_VARIABLES || asprintf(&assignment, "%s=%s", name, value) < 0)
		errx(1, "cannot keep %s", name);
	job_environment[count++] = assignment;
}

static void set_for_process(void *context, const char *name, const char *value)
{
	if (value ? setenv(name, value, 1) : unsetenv(name))
		err(1, "%s", name);
}

static double milliseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

int main(int argc, char **argv)
{
	static char *names[NODES];
	static uint32_t node_of_rank[RANKS];
	const fenceline_host host = {sizeof host, log_line, node_address, forward, task, kill_step, step_is_over};
	const fenceline_launch launch = {.size = sizeof launch, .job_id = getpid(), .detached = true};
	const fenceline_environment own = {.set = set_for_process};
	int forked[2], status;

	if (argc < 4)
		errx(2, "usage: large_step LIBRARY DIRECTORY PROGRAM...");
	if (!(library = dlopen(argv[1], RTLD_NOW)))
		errx(1, "%s", dlerror());
	if (ENTRY(fenceline_abi)() != FENCELINE_ABI)
		errx(1, "%s has another ABI", argv[1]);
	for (int node = 0; node < NODES; node++)
		if (asprintf(&names[node], "node%d", node) < 0)
			err(1, "asprintf");
	for (int rank = 0; rank < RANKS; rank++)
		node_of_rank[rank] = rank / RANKS_ON_A_NODE;
	const fenceline_step step = {
		.size = sizeof step,
		.job_id = launch.job_id,
		.uid = getuid(),
		.gid = getgid(),
		.node_count = NODES,
		.node_names = (const char *const *)names,
		.this_node = names[NODES - 1],
		.rank_count = RANKS,
		.node_of_rank = node_of_rank,
		.argv = (const char *const *)argv + 3,
		.job_environment = job_environment,
		.mpi_conf = (const char *[]){NULL},
		.working_directory = argv[2],
		.spool_directory = argv[2],
		.tmp_fs = argv[2],
		.flags = FENCELINE_STEP_RUNS_ON_HOST,
	};

	if (!ENTRY(fenceline_launcher_start)(&host, &launch, (fenceline_environment){.set = set_for_job}))
		errx(1, "the launcher did not start");
	if (getenv("SLURM_PMIX_STORE"))
		set_for_job(NULL, "SLURM_PMIX_STORE", getenv("SLURM_PMIX_STORE"));
	double before = milliseconds();
	if (!ENTRY(fenceline_step_start)(&host, &step, own))
		errx(1, "the step did not start");
	dprintf(STDOUT_FILENO, "start %.1f\n", milliseconds() - before);

	__typeof__(&fenceline_task_start) task_start = ENTRY(fenceline_task_start);
	if (pipe(forked) || (last_rank = fork()) < 0)
		err(1, "fork");
	/* As under Slurm, the task goes on only once its host has recorded it. */
	close(forked[1]);
	if (last_rank == 0) {
		if (read(forked[0], &status, 1) == 0 && task_start(RANKS - 1, own))
			execv(argv[3], argv + 3);
		_exit(127);
	}
	bool has_failed = waitpid(last_rank, &status, 0) < 0 || status;
	/* fenceline_step_finish, which removes the shared store, would wait for the other nodes. */
	_exit(system("rm -rf /dev/shm/pmix.$PPID.0.*") || has_failed);
}
