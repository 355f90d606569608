/* Asks the controller which nodes share a switch. SPDX-License-Identifier: GPL-2.0-or-later */
#include "glue.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The reply's layout is private to the topology plugin, so its text, as scontrol shows it, is read. */
static char *topology_text(void)
{
	topo_info_response_msg_t *topology = NULL;
	char *text = NULL;
	size_t length;
	FILE *stream;

	if (!xstrstr(slurm_conf.topology_plugin, "tree") && !xstrstr(slurm_conf.topology_plugin, "block"))
		return NULL;
	if (load_topology(&topology) != SLURM_SUCCESS)
		return NULL;
	if ((stream = open_memstream(&text, &length))) {
		print_topology(stream, topology);
		fclose(stream);
	}
	slurm_free_topo_info_msg(topology);
	return text;
}

char **leaf_switches(void)
{
	char *text = topology_text(), *rest = text, *line;
	char **lists = xcalloc(1, sizeof(*lists));
	size_t count = 0;

	while ((line = strsep(&rest, "\n"))) {
		const char *nodes = strstr(line, " Nodes=");

		/* Higher switches and aggregated blocks repeat the nodes of those below them. */
		if (!nodes || !(strstr(line, " Level=0 ") || strstr(line, "BlockName=") == line))
			continue;
		nodes += strlen(" Nodes=");
		xrecalloc(lists, count + 2, sizeof(*lists));
		lists[count++] = xstrndup(nodes, strcspn(nodes, " "));
	}
	free(text);
	return lists;
}

void free_switches(char **lists)
{
	for (char **list = lists; list && *list; list++)
		xfree(*list);
	xfree(lists);
}
