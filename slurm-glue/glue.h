/* What the glue's files share. SPDX-License-Identifier: GPL-2.0-or-later */
#ifndef FENCELINE_GLUE_H
#define FENCELINE_GLUE_H

#include "compat.h"
#include "fenceline.h"

#pragma GCC visibility push(hidden)

struct library {
	__typeof__(fenceline_launcher_start) *launcher_start;
	__typeof__(fenceline_launcher_finish) *launcher_finish;
	__typeof__(fenceline_step_start) *step_start;
	__typeof__(fenceline_task_start) *task_start;
	__typeof__(fenceline_step_finish) *step_finish;
};

/* library.c: opens libfenceline.so beside the glue. Logs the cause and returns NULL on failure. */
const struct library *open_library(void);

/* conf.c: the keys that mpi.conf sets, as NAME=value. The list ends with NULL. */
const char *const *conf_assignments(void);

/* host.c */
extern const fenceline_host slurm_host;
void host_serve_step(const stepd_step_rec_t *step);
uint32_t leader_job_id(uint32_t het_job_id, uint32_t job_id);

/* switches.c: the host list of each leaf switch in the job's topology. The array ends with NULL, or is NULL. */
char **leaf_switches(uint32_t job_id);
void free_switches(char **lists);

/* options.c: adds what srun's options say. */
void describe_options(fenceline_launch *launch);

/* describe.c */
void describe_step(const stepd_step_rec_t *step, char **environment, fenceline_step *description);
void free_description(fenceline_step *description);

#pragma GCC visibility pop

#endif
