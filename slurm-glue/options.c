/* Reads the options of the srun that has loaded the plugin. SPDX-License-Identifier: GPL-2.0-or-later */
#include "glue.h"

/* srun exports these to its plugins. No other program has both, and a missing one has the address NULL. */
extern slurm_opt_t opt __attribute__((weak));
extern srun_opt_t sropt __attribute__((weak));

void describe_options(fenceline_launch *launch)
{
	if (!&opt || !&sropt || !opt.srun_opt)
		return;
	if (opt.srun_opt->jobid == NO_VAL && opt.cpus_per_task <= 1 && !slurm_option_isset(&opt, "cpus-per-task") &&
	    !slurm_option_isset(&opt, "exclusive"))
		launch->flags |= FENCELINE_LAUNCH_FILLS_ALLOCATION;
	if (!opt.srun_opt->kill_bad_exit)
		launch->flags |= FENCELINE_LAUNCH_SURVIVES_BAD_EXIT;
	launch->wait_seconds = opt.srun_opt->max_wait > 0 ? opt.srun_opt->max_wait : 0;
}
