/* All that differs between Slurm releases. SPDX-License-Identifier: GPL-2.0-or-later */
#ifndef FENCELINE_COMPAT_H
#define FENCELINE_COMPAT_H

#include "slurm/slurm.h"

#define SLURM_SINCE(year, month) (SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(year, month, 0))

#if !SLURM_SINCE(22, 5)
#error "Fenceline needs Slurm 22.05 or later"
#endif

#include "src/common/env.h"
#include "src/common/hostlist.h"
#include "src/common/log.h"
#include "src/common/parse_config.h"
#include "src/common/read_config.h"
#include "src/common/run_in_daemon.h"
#include "src/common/slurm_opt.h"
#include "src/common/slurm_protocol_api.h"
#include "src/common/xmalloc.h"
#include "src/common/xstring.h"

#if SLURM_SINCE(23, 2)
#include "src/interfaces/acct_gather.h"
#include "src/interfaces/mpi.h"
#else
#include "src/common/slurm_acct_gather.h"
#include "src/common/slurm_mpi.h"
typedef mpi_plugin_client_info_t mpi_step_info_t;
typedef mpi_plugin_task_info_t mpi_task_info_t;
#endif

/* These two types have been both pointers and structs. */
typedef __typeof__(hostlist_create(NULL)) hostlist_pointer;
typedef __typeof__(list_create(NULL)) list_pointer;

/* glibc has an error() of its own. */
extern int slurm_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

#if SLURM_SINCE(25, 11)
/* No sluid is set, since that would outrank the job id. */
#define STEP_ID(job, step) ((slurm_step_id_t) { .job_id = job, .step_id = step, .step_het_comp = NO_VAL })
#define kill_job_step(job, step, signal) slurm_kill_job_step(&STEP_ID(job, step), signal, 0)
#define get_job_steps(job, step, response) slurm_get_job_steps(&STEP_ID(job, step), response, SHOW_ALL)
#else
#if SLURM_SINCE(23, 11)
#define kill_job_step(job, step, signal) slurm_kill_job_step(job, step, signal, 0)
#else
#define kill_job_step(job, step, signal) slurm_kill_job_step(job, step, signal)
#endif
#define get_job_steps(job, step, response) slurm_get_job_steps(0, job, step, response, SHOW_ALL)
#endif

#if SLURM_SINCE(26, 5)
#define load_job(job, response) slurm_load_job(response, STEP_ID(job, NO_VAL), SHOW_ALL)
#define look_up_allocation(job, response) slurm_allocation_lookup(STEP_ID(job, NO_VAL), response)
#else
#define load_job(job, response) slurm_load_job(response, job, SHOW_ALL)
#define look_up_allocation(job, response) slurm_allocation_lookup(job, response)
#endif

#define HAS_TOPOLOGY_YAML SLURM_SINCE(25, 5)

#if SLURM_SINCE(25, 5)
#define load_topology(response) slurm_load_topo(response, NULL)
#define print_topology(stream, topology) slurm_print_topo_info_msg(stream, topology, NULL, NULL, 1)
#else
#define load_topology(response) slurm_load_topo(response)
#if SLURM_SINCE(23, 11)
#define print_topology(stream, topology) slurm_print_topo_info_msg(stream, topology, NULL, 1)
#else
#define print_topology(stream, topology) slurm_print_topo_info_msg(stream, topology, 1)
#endif
#endif

#if SLURM_SINCE(25, 5)
#define waits_for_children(step) ((step)->flags & LAUNCH_WAIT_FOR_CHILDREN)
#else
#define waits_for_children(step) false
#endif

/* These releases call fini with the lock held that every RPC takes, so a node's last calls would block for ever. */
#if (SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(24, 11, 6) && !SLURM_SINCE(25, 5)) || \
	(SLURM_SINCE(25, 5) && SLURM_VERSION_NUMBER <= SLURM_VERSION_NUM(25, 5, 3))
#include "src/interfaces/auth.h"
#define allow_calls_in_fini() auth_setuid_unlock()
#define end_calls_in_fini() auth_setuid_lock()
#else
#define allow_calls_in_fini()
#define end_calls_in_fini()
#endif

/*
 * Slurm adds a mount of spool_dir on mount_spool_dir to a bundle's config.json, if it reads one. Earlier releases
 * mount a directory of each task's own, which does not exist yet when the step starts.
 */
#if SLURM_SINCE(25, 5)
#define container_mount(step, end) ((step)->container && (step)->container->config ? (step)->container->end : NULL)
#else
#define container_mount(step, end) NULL
#endif

#if SLURM_SINCE(25, 11)
#include "src/interfaces/namespace.h"
#define job_mounts_plugin slurm_conf.namespace_plugin
#define join_job_mounts(id, uid) namespace_g_join(&(id), uid, false)
#else
#if SLURM_SINCE(23, 2)
#include "src/interfaces/job_container.h"
#else
#include "src/slurmd/common/job_container_plugin.h"
#endif
#define job_mounts_plugin slurm_conf.job_container_plugin
#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(24, 11, 1)
#define join_job_mounts(id, uid) container_g_join(&(id), uid, false)
#else
#define join_job_mounts(id, uid) container_g_join((id).job_id, uid)
#endif
#endif

#endif
