/* The hooks that Slurm calls. SPDX-License-Identifier: GPL-2.0-or-later */
#include "glue.h"

const char plugin_name[] = "Fenceline PMIx plugin";
const char plugin_type[] = "mpi/pmix_rs";
const uint32_t plugin_version = SLURM_VERSION_NUMBER;
/* No plugin of Slurm's has this id, so its own PMIx plugin can be installed beside this one. */
const uint32_t plugin_id = 0x464c;

/* Set once this process serves a step. slurmd and slurmctld load the plugin too, but serve none. */
static const struct library *serving;

static void set_variable(void *context, const char *name, const char *value)
{
	char ***environment = context;

	if (value)
		env_array_overwrite(environment, name, value);
	else
		unsetenvp(*environment, name);
}

static fenceline_environment editable(char ***environment)
{
	return (fenceline_environment) { .context = environment, .set = set_variable };
}

extern void *mpi_p_client_prelaunch(const mpi_step_info_t *step, char ***environment)
{
	const struct library *library = open_library();
	const uint16_t *ports = slurm_get_srun_port_range();
	uint32_t job_id = leader_job_id(step->het_job_id, step->step_id.job_id);
	/* slurmstepd knows only its own switch, and fewer than three nodes have no use for a hierarchy. */
	char **switches = step->step_layout->node_cnt >= 3 ? leaf_switches(job_id) : NULL;
	fenceline_launch launch = {
		.size = sizeof(launch),
		.job_id = job_id,
		.step_id = step->step_id.step_id,
		.first_port = ports ? ports[0] : 0,
		.last_port = ports ? ports[1] : 0,
		.detached = running_in_slurmstepd(),
		.switches = (const char *const *) switches,
		.node_list = step->step_layout->node_list,
	};
	bool started;

	describe_options(&launch);
	started = library && library->launcher_start(&slurm_host, &launch, editable(environment));
	free_switches(switches);
	return started ? (void *) library : NULL;
}

extern int mpi_p_client_fini(void *state)
{
	const struct library *library = state;
	int code = library ? library->launcher_finish() : -1;

	/* srun heeds only a positive code, and exits with its low byte. */
	return code < 0 ? SLURM_SUCCESS : code ? code : 256;
}

extern int mpi_p_slurmstepd_prefork(const stepd_step_rec_t *step, char ***environment)
{
	const struct library *library = open_library();
	fenceline_step description;

	host_serve_step(step);
	if (!library) {
		slurm_host.kill_step();
		return SLURM_ERROR;
	}
	describe_step(step, *environment, &description);
	if (library->step_start(&slurm_host, &description, editable(environment)))
		serving = library;
	free_description(&description);
	return serving ? SLURM_SUCCESS : SLURM_ERROR;
}

extern int mpi_p_slurmstepd_task(const mpi_task_info_t *task, char ***environment)
{
	return serving && serving->task_start(task->gtaskid, editable(environment)) ? SLURM_SUCCESS : SLURM_ERROR;
}

extern void fini(void)
{
	const struct library *library = __atomic_exchange_n(&serving, NULL, __ATOMIC_ACQ_REL);

	if (library) {
		allow_calls_in_fini();
		library->step_finish();
		end_calls_in_fini();
	}
}
