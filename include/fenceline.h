/*
 * The interface between the Slurm glue (mpi_pmix_rs.so) and libfenceline.so.
 * SPDX-License-Identifier: GPL-2.0-or-later
 *
 * Compatibility: FENCELINE_ABI changes only if something here changes its meaning. Fields are added
 * at the end of a struct alone. Each struct that is passed by pointer starts with its size, and the
 * library reads fields that a caller's shorter struct lacks as zero.
 *
 * Ownership: arguments are borrowed for the call, and the library copies what it keeps. Only the
 * functions in fenceline_host are used later, until the matching finish call returns.
 *
 * The library starts threads, so it must never be unloaded. A process serves one step.
 * It runs fenceline-server and fenceline-topology, which must lie beside it.
 */
#ifndef FENCELINE_H
#define FENCELINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define FENCELINE_ABI 1

enum fenceline_log_level { FENCELINE_LOG_ERROR, FENCELINE_LOG_INFO, FENCELINE_LOG_DEBUG };

enum fenceline_forward_result {
	FENCELINE_FORWARDED,
	FENCELINE_NO_LISTENER, /* the node's slurmd found nothing on the socket */
	FENCELINE_UNREACHABLE,
};

typedef struct {
	int32_t pid; /* 0 until the task is forked */
	bool exited;
	bool signalled; /* Slurm has sent it SIGTERM or SIGKILL */
	int32_t wait_status;
} fenceline_task_record;

/* tasks has node_count entries, one for each node of the host list, or is NULL if not asked for. */
typedef void fenceline_step_visitor(void *context, uint32_t step_id, const char *host_list, const uint16_t *tasks,
				    uint32_t node_count);

typedef void fenceline_node_visitor(void *context, const char *node, uint32_t cpus);

/* Slurm's services. Any thread may call them, and all but log and task may block. */
typedef struct {
	size_t size;
	void (*log)(enum fenceline_log_level level, const char *line);
	/* Writes the node's numeric IP address. */
	bool (*node_address)(const char *node, char *address, size_t capacity);
	/* Delivers data to the socket of this name in the node's spool directory. */
	enum fenceline_forward_result (*forward)(const char *node, const char *socket_name,
						 const uint8_t *data, size_t length);
	fenceline_task_record (*task)(uint32_t rank);
	void (*kill_step)(void);
	/* Whether Slurm has ended the step or is ending it. */
	bool (*step_is_over)(void);
	/* Seconds until the job's time limit: INT64_MAX without one, and -1 if the controller does not say. */
	int64_t (*time_left)(void);
	/* Calls visit for each running step of the job. Returns false if the controller does not say. */
	bool (*running_steps)(uint32_t job_id, bool count_tasks, fenceline_step_visitor *visit, void *context);
	/* In a forked task: runs argv, which ends with NULL and is never freed, in place of the step's program. */
	void (*set_command)(uint32_t rank, char **argv);
	/* Whether the site has a task plugin, which may bind tasks to CPUs. */
	bool (*binds_tasks)(void);
	/* Calls visit for each node of the job. Returns false if the controller does not say. */
	bool (*allocation)(uint32_t job_id, fenceline_node_visitor *visit, void *context);
	/* Opens the job's mount namespace, for the caller to close. Returns -1 if its tasks stay in slurmstepd's. */
	int (*open_job_mounts)(void);
	/* Whether slurmstepd is done with the tasks, which it may never have forked. It does not block. */
	bool (*tasks_are_over)(void);
	/* Whether Slurm has suspended the job. It does not block. */
	bool (*is_suspended)(void);
	/* Like step_is_over, but false if the step is over only because its tasks have ended by themselves. */
	bool (*step_is_cancelled)(void);
} fenceline_host;

/* An environment that the library may change. A NULL value removes the variable. */
typedef struct {
	void *context;
	void (*set)(void *context, const char *name, const char *value);
} fenceline_environment;

/* srun has made the allocation itself, and was not asked for more CPUs than it has tasks. */
#define FENCELINE_LAUNCH_FILLS_ALLOCATION 1
/* srun --kill-on-bad-exit=0, as opposed to the site's default. */
#define FENCELINE_LAUNCH_SURVIVES_BAD_EXIT 2

/* A step, as its launcher sees it. */
typedef struct {
	size_t size;
	uint32_t job_id; /* of the leader, in a heterogeneous job */
	uint32_t step_id;
	uint16_t first_port, last_port; /* SrunPortRange, or 0 */
	bool detached; /* no srun waits for the step, and no finish call will come */
	const char *const *switches; /* each leaf switch's host list; ends with NULL; may be NULL */
	uint64_t flags; /* FENCELINE_LAUNCH_... */
	uint32_t wait_seconds; /* srun --wait, or 0 */
	const char *node_list; /* the step's nodes, of all components, as a host list; may be NULL */
} fenceline_launch;

/* srun --wait-for-children: a task has ended only when its descendants have. */
#define FENCELINE_STEP_WAITS_FOR_CHILDREN 1
/* The host keeps FENCELINE_LOG_DEBUG lines. Without this flag the library does not format them. */
#define FENCELINE_STEP_LOGS_DEBUG 2
/* srun --pty */
#define FENCELINE_STEP_HAS_TERMINAL 4
/* Neither srun --container nor an option of a SPANK plugin is given, so no container is started around argv. */
#define FENCELINE_STEP_RUNS_ON_HOST 8

/* A step, as one of its nodes sees it. */
typedef struct {
	size_t size;
	uint32_t job_id; /* of the leader, in a heterogeneous job */
	uint32_t step_id;
	uint32_t uid, gid;
	uint32_t group_count;
	const uint32_t *groups;

	uint32_t node_count;
	const char *const *node_names;
	const char *this_node;
	uint32_t rank_count;
	const uint32_t *node_of_rank; /* indexes node_names */
	const uint32_t *component_of_rank; /* NULL unless the step is heterogeneous */
	const char *multi_prog; /* the text of the --multi-prog file, or NULL */

	/* These three end with NULL. The last two hold NAME=value. */
	const char *const *argv;
	const char *const *job_environment;
	const char *const *mpi_conf;

	const char *working_directory;
	const char *spool_directory;
	const char *tmp_fs;
	uint16_t first_port, last_port; /* SrunPortRange, or 0 */
	/* A whole word, so that it does not lie in the padding of an earlier, shorter struct. */
	uint64_t flags; /* FENCELINE_STEP_... */
	/* A directory of the job's owner that srun --container mounts in all containers, and its path there; or NULL. */
	const char *container_source, *container_destination;
	uint64_t task_descriptors; /* how many Slurm will have open at once for this node's tasks; 0 if unknown */
} fenceline_step;

uint32_t fenceline_abi(void);

/*
 * In srun, before the launch: once for each component, perhaps on several threads. What it sets must
 * reach every node's job_environment. On failure it logs the cause and returns false.
 */
bool fenceline_launcher_start(const fenceline_host *host, const fenceline_launch *launch,
			      fenceline_environment environment);

/* Once for each start, when its tasks have ended. Returns srun's exit code, or -1 to leave it. */
int fenceline_launcher_finish(void);

/*
 * In slurmstepd, with its own ids, before any task is forked. On failure it tells the user the
 * cause, has the step killed, and returns false.
 */
bool fenceline_step_start(const fenceline_host *host, const fenceline_step *step,
			  fenceline_environment environment);

/* In each forked task, once all of the node's tasks are forked and bound. Takes no lock. */
bool fenceline_task_start(uint32_t rank, fenceline_environment environment);

/* When the node's tasks have ended. Returns when no other node needs this one, having cleaned up. */
void fenceline_step_finish(void);

#endif
