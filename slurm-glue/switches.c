/* Asks the controller which nodes share a switch. SPDX-License-Identifier: GPL-2.0-or-later */
#include "glue.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct lists {
	char **each; /* ends with NULL */
	size_t count;
};

static void add_list(struct lists *lists, char *nodes)
{
	xrecalloc(lists->each, lists->count + 2, sizeof(*lists->each));
	lists->each[lists->count++] = nodes;
}

/* The reply's layout is private to the topology plugin, so its text, as scontrol shows it, is read. */
static void add_from_topology_plugin(struct lists *lists)
{
	topo_info_response_msg_t *topology = NULL;
	char *text = NULL, *line;
	size_t length;
	FILE *stream;

	if (load_topology(&topology) != SLURM_SUCCESS || !topology)
		return;
	if ((stream = open_memstream(&text, &length))) {
		print_topology(stream, topology);
		fclose(stream);
	}
	slurm_free_topo_info_msg(topology);
	for (char *rest = text; (line = strsep(&rest, "\n"));) {
		const char *nodes = strstr(line, " Nodes=");

		/* Higher switches and aggregated blocks repeat the nodes of those below them. */
		if (!nodes || !(strstr(line, " Level=0 ") || strstr(line, "BlockName=") == line))
			continue;
		nodes += strlen(" Nodes=");
		add_list(lists, xstrndup(nodes, strcspn(nodes, " ")));
	}
	free(text);
}

#if HAS_TOPOLOGY_YAML
/*
 * Returns NULL for the default topology. The controller is asked, because scontrol can change a partition's
 * topology, and SLURM_JOB_PARTITION may be another job's.
 */
static char *topology_name(uint32_t job_id)
{
	partition_info_msg_t *partitions = NULL;
	job_info_msg_t *jobs = NULL;
	char *name = NULL;

	if (slurm_load_partitions(0, &partitions, SHOW_ALL) != SLURM_SUCCESS || !partitions)
		return NULL;
	for (uint32_t i = 0; i < partitions->record_count && !name; i++) {
		const partition_info_t *partition = &partitions->partition_array[i];

		if (!partition->topology_name)
			continue;
		if (!jobs && (load_job(job_id, &jobs) != SLURM_SUCCESS || !jobs))
			break;
		if (jobs->record_count && !xstrcmp(jobs->job_array[0].partition, partition->name))
			name = xstrdup(partition->topology_name);
	}
	slurm_free_job_info_msg(jobs);
	slurm_free_partition_info_msg(partitions);
	return name;
}

/* If a line of YAML has this key, returns its value, without quotes and cut off in place. */
static char *value_of(const char *key, char *line)
{
	line += strspn(line, "- ");
	if (strncmp(line, key, strlen(key)))
		return NULL;
	line += strlen(key);
	line += strspn(line, " '\"");
	line[strcspn(line, "'\"")] = '\0';
	return line;
}

/*
 * Reads what `scontrol show topoconf` shows: a key on each line, the default topology first, and nodes only for leaves.
 * slurm_load_topo() would parse this host's topology.yaml, and make srun exit if that fails.
 */
static void add_from_topology_yaml(struct lists *lists, uint32_t job_id)
{
	topo_config_response_msg_t *topologies = NULL;
	char *wanted, *line, *value;
	bool in_wanted = false;

	if (slurm_load_topo_config(&topologies) != SLURM_SUCCESS || !topologies)
		return;
	wanted = topology_name(job_id);
	for (char *rest = topologies->config; (line = strsep(&rest, "\n"));) {
		if ((value = value_of("topology:", line))) {
			if (in_wanted)
				break;
			in_wanted = !wanted || !strcmp(value, wanted);
		} else if (in_wanted && (value = value_of("nodes:", line))) {
			add_list(lists, xstrdup(value));
		}
	}
	xfree(wanted);
	slurm_free_topo_config_msg(topologies);
}

static bool site_has_topology_yaml(void)
{
	char *path = get_extra_conf_path("topology.yaml");
	bool exists = path && !access(path, F_OK);

	xfree(path);
	return exists;
}
#endif

/* The controller is not asked if the site has no topology. */
char **leaf_switches(uint32_t job_id __attribute__((unused)))
{
	struct lists lists = { 0 };

#if HAS_TOPOLOGY_YAML
	/* Slurm prefers this file to TopologyPlugin. */
	if (site_has_topology_yaml()) {
		add_from_topology_yaml(&lists, job_id);
		return lists.each;
	}
#endif
	if (xstrstr(slurm_conf.topology_plugin, "tree") || xstrstr(slurm_conf.topology_plugin, "block"))
		add_from_topology_plugin(&lists);
	return lists.each;
}

void free_switches(char **lists)
{
	for (char **list = lists; list && *list; list++)
		xfree(*list);
	xfree(lists);
}
