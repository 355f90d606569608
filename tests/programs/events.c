/* events MODE [NUMBER]: raises events, and survives losses. */
#include "feature.h"
#include <stdatomic.h>

enum { TO_STEP = PMIX_EXTERNAL_ERR_BASE - 1, TO_JOB = TO_STEP - 1, TO_NODE = TO_STEP - 2, TO_LAST = TO_STEP - 3 };

static atomic_uint heard[4], alarms, lost[MOST_RANKS];

static void count(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t infos[], size_t size,
		  pmix_info_t *results, size_t result_count, pmix_event_notification_cbfunc_fn_t done, void *context)
{
	(void)id, (void)results, (void)result_count;
	if (code == PMIX_ERR_PROC_TERM_WO_SYNC) {
		const pmix_value_t *victim = find(infos, size, PMIX_EVENT_AFFECTED_PROC);
		ENSURE(victim && victim->data.proc->rank < job_size);
		lost[victim->data.proc->rank]++;
	} else if (code == PMIX_ERR_PROC_ABORTED) {
		alarms++;
	} else {
		const pmix_value_t *text = find(infos, size, "test.text");
		ENSURE(source->rank == 0 && text && !strcmp(text->data.string, "hello"));
		heard[TO_STEP - code]++;
	}
	done(PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, context);
}

static void listen_for_events(void)
{
	pmix_status_t codes[] = {TO_STEP, TO_JOB, TO_NODE, TO_LAST, PMIX_ERR_PROC_ABORTED, PMIX_ERR_PROC_TERM_WO_SYNC};

	ENSURE(PMIx_Register_event_handler(codes, 6, NULL, 0, count, NULL, NULL) >= 0);
	barrier();
}

static void raise_event(pmix_status_t code, pmix_data_range_t range)
{
	pmix_proc_t last = peer(job_size - 1);
	pmix_info_t infos[] = {info("test.text", "hello", PMIX_STRING), info(PMIX_EVENT_CUSTOM_RANGE, &last, PMIX_PROC)};

	CHECK(PMIx_Notify_event(code, &me, range, infos, range == PMIX_RANGE_CUSTOM ? 2 : 1, NULL, NULL));
}

static void await(atomic_uint *counter)
{
	for (int tries = 0; !*counter; usleep(10000))
		if (++tries == 2000)
			FAIL("an event did not come");
}

/* For two ranks a node, in blocks. Whether a rank hears its own event is up to libpmix. */
static void ranges(void)
{
	listen_for_events();
	if (me.rank == 0) {
		raise_event(TO_NODE, PMIX_RANGE_LOCAL);
		raise_event(TO_LAST, PMIX_RANGE_CUSTOM);
		raise_event(TO_STEP, PMIX_RANGE_NAMESPACE);
		raise_event(TO_JOB, PMIX_RANGE_SESSION);
		raise_event(PMIX_ERR_PROC_ABORTED, PMIX_RANGE_NAMESPACE);
	} else {
		await(&heard[0]);
		await(&heard[1]);
		await(&alarms);
	}
	barrier();
	usleep(500000);
	if (me.rank != 0) {
		ENSURE(heard[0] == 1 && heard[1] == 1 && alarms == 1);
		ENSURE(heard[TO_STEP - TO_NODE] == (me.rank == 1));
		ENSURE(heard[TO_STEP - TO_LAST] == (me.rank == job_size - 1));
	}
	barrier();
}

static void go_on_without(pmix_rank_t victim)
{
	struct set rest = ranks(0, 1, victim);

	await(&lost[victim]);
	put_pattern("after", 0, 100);
	collect(rest.procs, rest.count);
	for (size_t i = 0; i < rest.count; i++)
		expect_collected(rest.procs[i].rank, "after", 100);
	CHECK(construct("survivors", &rest, NULL));
	CHECK(PMIx_Group_destruct("survivors", NULL, 0));
	for (pmix_rank_t rank = 0; rank < job_size; rank++)
		ENSURE(lost[rank] == (rank == victim));
}

static void lose_rank(void)
{
	listen_for_events();
	if (me.rank == number) {
		usleep(300000);
		raise(SIGKILL);
	}
	go_on_without(number);
}

/* For one rank a node. The test takes the victim's node away. */
static void lose_node(void)
{
	pmix_info_t name = info("kept", "value", PMIX_STRING);
	pmix_pdata_t found = {.key = "kept"};

	if (me.rank == 1)
		CHECK(PMIx_Publish(&name, 1));
	listen_for_events();
	if (me.rank == number) {
		printf("the victim runs under %d as %d\n", getppid(), getpid());
		pause();
	}
	go_on_without(number);
	CHECK(PMIx_Lookup(&found, 1, NULL, 0));
}

int main(int argc, char **argv)
{
	static const struct mode modes[] = {{"ranges", ranges}, {"lose-rank", lose_rank}, {"lose-node", lose_node}, {0}};
	return run_mode(argc, argv, modes);
}
