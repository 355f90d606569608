/* Slurm's services, for the library. SPDX-License-Identifier: GPL-2.0-or-later */
#include "glue.h"

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>

static const stepd_step_rec_t *served;

void host_serve_step(const stepd_step_rec_t *step)
{
	served = step;
}

uint32_t leader_job_id(uint32_t het_job_id, uint32_t job_id)
{
	return het_job_id && het_job_id != NO_VAL ? het_job_id : job_id;
}

static void log_line(enum fenceline_log_level level, const char *line)
{
	if (level == FENCELINE_LOG_ERROR)
		slurm_error("fenceline: %s", line);
	else
		log_var(level == FENCELINE_LOG_INFO ? LOG_LEVEL_INFO : LOG_LEVEL_DEBUG, "fenceline: %s", line);
}

static bool node_address(const char *node, char *text, size_t capacity)
{
	slurm_addr_t address = { 0 };

	return slurm_conf_get_addr(node, &address, 0) == SLURM_SUCCESS &&
	       !getnameinfo((struct sockaddr *) &address, sizeof(address), text, capacity, NULL, 0, NI_NUMERICHOST);
}

static enum fenceline_forward_result forward(const char *node, const char *socket_name, const uint8_t *data,
					     size_t length)
{
	char *nodes = xstrdup(node);
	/* The receiving slurmd would put the node's name in the place of %h, where its spool directory has the host's. */
	char *host = slurm_conf_get_hostname(node);
	char *path = slurm_conf_expand_slurmd_path(slurm_conf.slurmd_spooldir, node, host ? host : node);
	int code;

	xstrfmtcat(path, "/%s", socket_name);
	code = slurm_forward_data(&nodes, path, length, (const char *) data);
	xfree(nodes);
	xfree(host);
	xfree(path);
	if (code == SLURM_SUCCESS)
		return FENCELINE_FORWARDED;
	log_var(LOG_LEVEL_DEBUG, "fenceline: forwarding to %s failed with %d", node, code);
	return code == ENOENT || code == ECONNREFUSED ? FENCELINE_NO_LISTENER : FENCELINE_UNREACHABLE;
}

static stepd_step_task_info_t *task_of(uint32_t rank)
{
	uint32_t offset = served->het_job_task_offset == NO_VAL ? 0 : served->het_job_task_offset;

	for (uint32_t i = 0; i < served->node_tasks; i++)
		if (served->task[i]->gtid + offset == rank)
			return served->task[i];
	return NULL;
}

static fenceline_task_record task_record(uint32_t rank)
{
	const stepd_step_task_info_t *task = task_of(rank);
	fenceline_task_record record = { 0 };

	if (task) {
		/* Slurm writes these without a lock: the status first, and then the flag. */
		record.exited = __atomic_load_n(&task->exited, __ATOMIC_ACQUIRE);
		record.wait_status = task->estatus;
		record.signalled = __atomic_load_n(&task->killed_by_cmd, __ATOMIC_ACQUIRE);
		record.pid = task->pid > 0 ? task->pid : 0;
	}
	return record;
}

static void set_command(uint32_t rank, char **argv)
{
	stepd_step_task_info_t *task = task_of(rank);

	if (!task)
		return;
	task->argv = argv;
	for (task->argc = 0; argv[task->argc];)
		task->argc++;
}

/* Only SIGKILL to the leader spreads to every component of a heterogeneous job. */
static void kill_step(void)
{
	kill_job_step(leader_job_id(served->het_job_id, served->step_id.job_id), served->step_id.step_id, SIGKILL);
}

/* Slurm sets killed_by_cmd for SIGTERM too, which a step may outlive, so the task's status is checked. */
static bool killed_by_slurm(const stepd_step_task_info_t *task)
{
	siginfo_t end = { 0 };

	if (!__atomic_load_n(&task->killed_by_cmd, __ATOMIC_ACQUIRE) || task->pid <= 0)
		return false;
	if (!waitid(P_PID, task->pid, &end, WEXITED | WNOHANG | WNOWAIT))
		return end.si_code == CLD_KILLED && end.si_status == SIGKILL;
	/* Slurm has reaped it, and may not have stored the status yet. */
	return !__atomic_load_n(&task->exited, __ATOMIC_ACQUIRE) ||
	       (WIFSIGNALED(task->estatus) && WTERMSIG(task->estatus) == SIGKILL);
}

enum step_state { STEP_RUNNING, STEP_COMPLETE, STEP_CANCELLED };

static enum step_state step_state(void)
{
	job_step_info_response_msg_t *steps = NULL;
	job_info_msg_t *jobs = NULL;
	bool running = false, cancelled = false, signalled = false;

	/* The controller lists a cancelled step as running until its last node is done, and then not at all. */
	for (uint32_t i = 0; i < served->node_tasks; i++) {
		if (killed_by_slurm(served->task[i]))
			return STEP_CANCELLED;
		signalled |= __atomic_load_n(&served->task[i]->killed_by_cmd, __ATOMIC_ACQUIRE);
	}
	if (get_job_steps(served->step_id.job_id, served->step_id.step_id, &steps) == SLURM_SUCCESS) {
		for (uint32_t i = 0; i < steps->job_step_count; i++) {
			running |= (steps->job_steps[i].state & JOB_STATE_BASE) < JOB_COMPLETE;
			cancelled |= (steps->job_steps[i].state & JOB_STATE_BASE) > JOB_COMPLETE;
		}
		slurm_free_job_step_info_response_msg(steps);
	} else if (errno != ESLURM_INVALID_JOB_ID) {
		return STEP_RUNNING;
	}
	if (!running && (cancelled || signalled))
		return STEP_CANCELLED;
	if (load_job(served->step_id.job_id, &jobs) == SLURM_SUCCESS) {
		cancelled = true;
		for (uint32_t i = 0; i < jobs->record_count; i++)
			cancelled &= (jobs->job_array[i].job_state & JOB_STATE_BASE) >= JOB_COMPLETE;
		slurm_free_job_info_msg(jobs);
	}
	return cancelled ? STEP_CANCELLED : running ? STEP_RUNNING : STEP_COMPLETE;
}

static bool step_is_over(void)
{
	return step_state() != STEP_RUNNING;
}

static bool step_is_cancelled(void)
{
	return step_state() == STEP_CANCELLED;
}

static int64_t time_left(void)
{
	job_info_msg_t *jobs = NULL;
	int64_t seconds = -1;

	if (load_job(served->step_id.job_id, &jobs) != SLURM_SUCCESS)
		return -1;
	if (jobs->record_count) {
		const slurm_job_info_t *job = &jobs->job_array[0];

		seconds = job->time_limit == INFINITE ? INT64_MAX : MAX(job->end_time - time(NULL), 0);
	}
	slurm_free_job_info_msg(jobs);
	return seconds;
}

static bool running_steps(uint32_t job_id, bool count_tasks, fenceline_step_visitor *visit, void *context)
{
	job_step_info_response_msg_t *steps = NULL;

	if (get_job_steps(job_id, NO_VAL, &steps) != SLURM_SUCCESS)
		return false;
	for (uint32_t i = 0; i < steps->job_step_count; i++) {
		job_step_info_t *step = &steps->job_steps[i];
		slurm_step_layout_t *layout;

		/* The batch script, the extern step and steps that wait have numbers beyond the normal ones. */
		if (step->step_id.step_id > SLURM_MAX_NORMAL_STEP_ID || (step->state & JOB_STATE_BASE) >= JOB_COMPLETE)
			continue;
		if (!count_tasks) {
			visit(context, step->step_id.step_id, step->nodes, NULL, 0);
		} else if ((layout = slurm_job_step_layout_get(&step->step_id))) {
			visit(context, step->step_id.step_id, layout->node_list, layout->tasks, layout->node_cnt);
			slurm_job_step_layout_free(layout);
		}
	}
	slurm_free_job_step_info_response_msg(steps);
	return true;
}

static bool allocation(uint32_t job_id, fenceline_node_visitor *visit, void *context)
{
	resource_allocation_response_msg_t *job = NULL;
	hostlist_pointer nodes;
	char *node;

	if (look_up_allocation(job_id, &job) != SLURM_SUCCESS || !job)
		return false;
	nodes = hostlist_create(job->node_list);
	for (uint32_t run = 0; run < job->num_cpu_groups; run++) {
		for (uint32_t i = 0; i < job->cpu_count_reps[run] && (node = hostlist_shift(nodes)); i++) {
			visit(context, node, job->cpus_per_node[run]);
			free(node);
		}
	}
	hostlist_destroy(nodes);
	slurm_free_resource_allocation_response_msg(job);
	return true;
}

static bool tasks_are_over(void)
{
	return __atomic_load_n(&served->state, __ATOMIC_ACQUIRE) == SLURMSTEPD_STEP_ENDING;
}

static bool binds_tasks(void)
{
	return slurm_conf.task_plugin && xstrcmp(slurm_conf.task_plugin, "task/none");
}

/* A thread can change its mount namespace once it has a working directory of its own. */
static void *visit_job_mounts(void *descriptor)
{
	slurm_step_id_t step = served->step_id;

	if (!unshare(CLONE_FS) && join_job_mounts(step, served->uid) == SLURM_SUCCESS)
		*(int *) descriptor = open("/proc/thread-self/ns/mnt", O_RDONLY | O_CLOEXEC);
	return NULL;
}

static int open_job_mounts(void)
{
	pthread_t thread;
	int descriptor = -1;

	if (!xstrstr(job_mounts_plugin, "tmpfs") || (served->flags & LAUNCH_NO_ALLOC))
		return -1;
	if (!pthread_create(&thread, NULL, visit_job_mounts, &descriptor))
		pthread_join(thread, NULL);
	return descriptor;
}

const fenceline_host slurm_host = {
	.size = sizeof(slurm_host),
	.log = log_line,
	.node_address = node_address,
	.forward = forward,
	.task = task_record,
	.kill_step = kill_step,
	.step_is_over = step_is_over,
	.time_left = time_left,
	.running_steps = running_steps,
	.set_command = set_command,
	.binds_tasks = binds_tasks,
	.allocation = allocation,
	.open_job_mounts = open_job_mounts,
	.tasks_are_over = tasks_are_over,
	/* slurmstepd keeps its own flag private, but sets this one with it, whatever accounting there is. */
	.is_suspended = acct_gather_suspend_test,
	.step_is_cancelled = step_is_cancelled,
};
