/* Turns Slurm's step record into a plain description. SPDX-License-Identifier: GPL-2.0-or-later */
#include "glue.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

static const char *const *node_names(const char *node_list, uint32_t count)
{
	hostlist_pointer hosts = hostlist_create(node_list);
	char **names = xcalloc(count + 1, sizeof(*names));

	for (uint32_t node = 0; hosts && node < count; node++)
		names[node] = hostlist_shift(hosts);
	hostlist_destroy(hosts);
	return (const char *const *) names;
}

/* A rank that Slurm placed nowhere gets NO_VAL, which the library refuses. */
static const uint32_t *node_of_rank(const fenceline_step *step, const uint16_t *counts, uint32_t **ranks)
{
	uint32_t *nodes = xcalloc(step->rank_count, sizeof(*nodes));

	for (uint32_t rank = 0; rank < step->rank_count; rank++)
		nodes[rank] = NO_VAL;
	for (uint32_t node = 0; counts && ranks && node < step->node_count; node++)
		for (uint16_t i = 0; i < counts[node]; i++)
			if (ranks[node][i] < step->rank_count)
				nodes[ranks[node][i]] = node;
	return nodes;
}

/* Slurm opens a file, or else a pipe, for each standard stream, and keeps one end of a further pipe until the exec. */
static uint64_t task_descriptors(const stepd_step_rec_t *step)
{
	uint64_t count = 0;

	if (step->flags & LAUNCH_PTY)
		return 5 * step->node_tasks;
	for (uint32_t i = 0; i < step->node_tasks; i++) {
		const char *outputs[] = {step->task[i]->ofname, step->task[i]->efname};

		count += step->task[i]->ifname ? 2 : 3;
		for (int stream = 0; stream < 2; stream++) {
			bool is_labelled = (step->flags & LAUNCH_LABEL_IO) && xstrcmp(outputs[stream], "/dev/null");

			count += outputs[stream] && !is_labelled ? 1 : 2;
		}
	}
	return count;
}

/* Slurm has taken the SPANK options that salloc passes on out of the step's environment, but not out of the request. */
static bool runs_on_host(const stepd_step_rec_t *step)
{
	for (uint32_t i = 0; i < step->msg->envc; i++)
		if (!xstrncmp(step->msg->env[i], "_SLURM_SPANK_OPTION_", strlen("_SLURM_SPANK_OPTION_")))
			return false;
	return !step->container && !(step->options && list_count(step->options));
}

void describe_step(const stepd_step_rec_t *step, char **environment, fenceline_step *description)
{
	const launch_tasks_request_msg_t *launch = step->msg;
	const uint16_t *ports = slurm_get_srun_port_range();
	bool heterogeneous = step->het_job_offset != NO_VAL && step->het_job_tids;
	bool multi_prog = (step->flags & LAUNCH_MULTI_PROG) && launch->argc > 1;
	char host[HOST_NAME_MAX + 1] = "";

	/* slurmd has put this name in the place of %h. */
	gethostname_short(host, sizeof(host));
	*description = (fenceline_step) {
		.size = sizeof(*description),
		.job_id = leader_job_id(step->het_job_id, step->step_id.job_id),
		.step_id = step->step_id.step_id,
		.uid = step->uid,
		.gid = step->gid,
		.group_count = step->gids ? step->ngids : 0,
		.groups = step->gids,
		.node_count = heterogeneous ? step->het_job_nnodes : step->nnodes,
		.this_node = step->node_name,
		.rank_count = heterogeneous ? step->het_job_ntasks : step->ntasks,
		.component_of_rank = heterogeneous ? step->het_job_tid_offsets : NULL,
		.multi_prog = multi_prog ? launch->argv[1] : NULL,
		.argv = (const char *const *) step->task[0]->argv,
		.job_environment = (const char *const *) environment,
		.mpi_conf = conf_assignments(),
		.working_directory = step->cwd,
		.spool_directory = slurm_conf_expand_slurmd_path(slurm_conf.slurmd_spooldir, step->node_name, host),
		.tmp_fs = slurm_get_tmp_fs(step->node_name),
		.first_port = ports ? ports[0] : 0,
		.last_port = ports ? ports[1] : 0,
		.flags = (waits_for_children(step) ? FENCELINE_STEP_WAITS_FOR_CHILDREN : 0) |
			 (step->flags & LAUNCH_PTY ? FENCELINE_STEP_HAS_TERMINAL : 0) |
			 (runs_on_host(step) ? FENCELINE_STEP_RUNS_ON_HOST : 0) |
			 (get_log_level() >= LOG_LEVEL_DEBUG ? FENCELINE_STEP_LOGS_DEBUG : 0),
		.container_source = container_mount(step, spool_dir),
		.container_destination = container_mount(step, mount_spool_dir),
		.task_descriptors = task_descriptors(step),
	};
	description->node_names = node_names(heterogeneous ? step->het_job_node_list : launch->complete_nodelist,
					     description->node_count);
	description->node_of_rank = heterogeneous ?
		node_of_rank(description, step->het_job_task_cnts, step->het_job_tids) :
		node_of_rank(description, launch->tasks_to_launch, launch->global_task_ids);
}

void free_description(fenceline_step *description)
{
	for (uint32_t node = 0; node < description->node_count; node++)
		free((char *) description->node_names[node]);
	xfree(description->node_names);
	xfree(description->node_of_rank);
	xfree(description->spool_directory);
	xfree(description->tmp_fs);
}
