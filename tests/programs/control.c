/*
 * PMIx_Job_control, and tools: control MODE
 *
 *   signal      rank 0 sends SIGUSR1 to the last rank, and then SIGUSR2 to all
 *   terminate   rank 0 terminates the last rank
 *   task        each task connects as a tool, and reads the process table
 *   tool        a tool from outside prints the process table, and kills rank 1
 */
#include "rank.h"

#include <pmix_tool.h>
#include <signal.h>

static pmix_status_t control(pmix_proc_t target, pmix_info_t directive)
{
	pmix_info_t *results = NULL;
	size_t count = 0;
	return PMIx_Job_control(&target, 1, &directive, 1, &results, &count);
}

static pmix_info_t signalling(int signal)
{
	return info(PMIX_JOB_CTRL_SIGNAL, &signal, PMIX_INT);
}

static int act_as_tool(bool is_task)
{
	pmix_query_t query = {.keys = (char *[]){PMIX_QUERY_PROC_TABLE, NULL}};
	pmix_info_t *results;
	size_t count;

	CHECK(PMIx_tool_init(&me, NULL, 0));
	CHECK(PMIx_Query_info(&query, 1, &results, &count));
	pmix_data_array_t *table = results[0].value.data.darray;
	pmix_proc_info_t *rows = table->array;
	if (is_task)
		printf("rank %u %s\n", me.rank, table->size == env_number("SLURM_STEP_NUM_TASKS") ? "ok" : "sees too few");
	for (size_t i = 0; !is_task && i < table->size; i++)
		printf("row %u %s %s\n", rows[i].proc.rank, rows[i].hostname, rows[i].pid > 0 ? "has a pid" : "");
	if (!is_task)
		CHECK(control(rows[1].proc, flag(PMIX_JOB_CTRL_KILL)));
	CHECK(PMIx_tool_finalize());
	return 0;
}

int main(int count, char **words)
{
	const char *mode = words[count - 1];
	sigset_t signals;
	int got;

	if (!strcmp(mode, "task") || !strcmp(mode, "tool"))
		return act_as_tool(!strcmp(mode, "task"));
	sigemptyset(&signals);
	sigaddset(&signals, SIGUSR1);
	sigaddset(&signals, SIGUSR2);
	sigprocmask(SIG_BLOCK, &signals, NULL);
	start();
	barrier();
	pmix_proc_t last = peer(job_size - 1), stranger = {.nspace = "another"};
	if (me.rank == 0 && !strcmp(mode, "terminate")) {
		CHECK(control(last, flag(PMIX_JOB_CTRL_TERMINATE)));
	} else if (me.rank == 0) {
		if (control(stranger, signalling(SIGUSR1)) != PMIX_ERR_BAD_PARAM ||
		    control(peer(job_size), signalling(SIGUSR1)) != PMIX_ERR_BAD_PARAM ||
		    control(last, signalling(1000)) != PMIX_ERR_BAD_PARAM)
			FAIL("a bad request was not refused");
		CHECK(control(me, flag(PMIX_JOB_CTRL_PREEMPTIBLE)));
		CHECK(control(last, signalling(SIGUSR1)));
		CHECK(control(peer(PMIX_RANK_WILDCARD), signalling(SIGUSR2)));
	}
	if (me.rank == last.rank && (sigwait(&signals, &got) || got != SIGUSR1))
		FAIL("SIGUSR1 did not come first");
	if (sigwait(&signals, &got) || got != SIGUSR2)
		FAIL("it got signal %d", got);
	return finish();
}
