/* One of two steps that find each other by name. Usage: two_steps MY_NAME OTHER_NAME ACTION... */
#include "other_step.h"

#define SIZE 3000
#define GREETING (PMIX_EXTERNAL_ERR_BASE - 7)

static pmix_proc_t other, both[2];
static uint32_t other_size;
static int greetings;

static pmix_status_t look_up(const char *name, bool wait)
{
	pmix_pdata_t found = {0};
	pmix_info_t waiting = info(PMIX_WAIT, &(int){0}, PMIX_INT);

	strncpy(found.key, name, PMIX_MAX_KEYLEN);
	pmix_status_t status = PMIx_Lookup(&found, 1, &waiting, wait);
	if (status == PMIX_SUCCESS) {
		other = found.proc;
		other_size = found.value.data.uint32;
	}
	return status;
}

/* The two steps' values differ, so that one cannot pass for the other. */
static unsigned round_of(const pmix_proc_t *proc)
{
	return strcmp(proc->nspace, both[0].nspace) != 0;
}

static void read_other(const char *key)
{
	for (pmix_proc_t owner = other; owner.rank < other_size; owner.rank++) {
		pmix_value_t *value;

		CHECK(PMIx_Get(&owner, key, NULL, 0, &value));
		if (value->data.bo.size != SIZE || memcmp(value->data.bo.bytes, pattern(owner.rank, round_of(&owner), SIZE), SIZE))
			FAIL("%s of the other step's rank %u has the wrong bytes", key, owner.rank);
	}
}

static void greeted(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t *infos, size_t count,
		    pmix_info_t *results, size_t result_count, pmix_event_notification_cbfunc_fn_t done, void *context)
{
	(void)id, (void)code, (void)infos, (void)count, (void)results, (void)result_count;
	if (!strcmp(source->nspace, other.nspace))
		__atomic_add_fetch(&greetings, 1, __ATOMIC_SEQ_CST);
	done(PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, context);
}

static void exchange_events(void)
{
	if (PMIx_Register_event_handler(&(pmix_status_t){GREETING}, 1, NULL, 0, greeted, NULL, NULL) < 0)
		FAIL("no handler");
	CHECK(PMIx_Fence(both, 2, NULL, 0));
	CHECK(PMIx_Notify_event(GREETING, &me, PMIX_RANGE_SESSION, NULL, 0, NULL, NULL));
	while (__atomic_load_n(&greetings, __ATOMIC_SEQ_CST) < (int)other_size)
		usleep(10000);
	CHECK(PMIx_Fence(both, 2, NULL, 0));
	if (greetings != (int)other_size)
		FAIL("%d greetings from %u ranks", greetings, other_size);
}

static void form_group(void)
{
	pmix_info_t wants_id = flag(PMIX_GROUP_ASSIGN_CONTEXT_ID), *results;
	size_t count;

	CHECK(PMIx_Group_construct("both", both, 2, &wants_id, 1, &results, &count));
	for (size_t i = 0; i < count; i++)
		if (!strcmp(results[i].key, PMIX_GROUP_CONTEXT_ID))
			printf("context %zu\n", results[i].value.data.size);
	CHECK(PMIx_Group_destruct("both", NULL, 0));
}

static void act(const char *action)
{
	pmix_value_t *value;

	if (!strcmp(action, "connect")) {
		CHECK(PMIx_Connect(both, 2, NULL, 0));
		CHECK(PMIx_Get(&both[round_of(&other)], PMIX_JOB_SIZE, NULL, 0, &value));
		if (value->data.uint32 != other_size)
			FAIL("the other step has %u ranks, not %u", other_size, value->data.uint32);
	} else if (!strcmp(action, "resolve")) {
		print_placement("others", other.nspace);
		expect_size_of(other.nspace, other_size);
	} else if (!strcmp(action, "resolve-nobody")) {
		char misspelt[PMIX_MAX_NSLEN + 1];

		snprintf(misspelt, sizeof misspelt, "%.200s0", other.nspace);
		expect_unknown(misspelt);
		snprintf(misspelt, sizeof misspelt, "slurm.pmix.%u.999", env_number("SLURM_JOB_ID"));
		expect_unknown(misspelt);
	} else if (!strcmp(action, "disconnect")) {
		CHECK(PMIx_Disconnect(both, 2, NULL, 0));
	} else if (!strcmp(action, "fence")) {
		CHECK(PMIx_Fence(both, 2, NULL, 0));
	} else if (!strcmp(action, "get")) {
		put_pattern("fetched", round_of(&me), SIZE);
		read_other("fetched");
	} else if (!strcmp(action, "collect")) {
		put_pattern("collected", round_of(&me), SIZE);
		collect(both, 2);
		read_other("collected");
	} else if (!strcmp(action, "group")) {
		form_group();
	} else if (!strcmp(action, "events")) {
		exchange_events();
	} else if (!strcmp(action, "failing-fence")) {
		printf("fence: %s\n", PMIx_Fence(both, 2, NULL, 0) == PMIX_SUCCESS ? "passed" : "failed");
	} else if (!strcmp(action, "failing-get")) {
		/* The later tries meet the step's going at every stage. */
		bool passed = false;
		for (int try = 0; try < 50; try++)
			passed |= PMIx_Get(&other, "never", NULL, 0, &value) == PMIX_SUCCESS;
		printf("get: %s\n", passed ? "passed" : "failed");
	} else if (!strcmp(action, "get-from-nobody")) {
		pmix_proc_t nobody = other;
		nobody.rank = 1000;
		if (PMIx_Get(&nobody, "never", NULL, 0, &value) == PMIX_SUCCESS)
			FAIL("a rank that does not exist has data");
	} else if (!strcmp(action, "abort")) {
		PMIx_Abort(7, "on purpose", NULL, 0);
	} else if (!strcmp(action, "pause")) {
		printf("pausing in %s\n", me.nspace);
		while (access("go", F_OK))
			usleep(20000);
	} else {
		FAIL("no action %s", action);
	}
}

/* For a step of another job, which knows a name and a namespace of this one. */
static int stay_outside(const char *name, const char *namespace)
{
	both[0] = both[1] = peer(PMIX_RANK_WILDCARD);
	strncpy(both[1].nspace, namespace, PMIX_MAX_NSLEN);
	if (look_up(name, false) != PMIX_ERR_NOT_FOUND)
		FAIL("the name %s is seen", name);
	if (PMIx_Connect(both, 2, NULL, 0) == PMIX_SUCCESS)
		FAIL("connected");
	return finish();
}

int main(int argc, char **argv)
{
	start();
	if (!strcmp(argv[1], "outsider"))
		return stay_outside(argv[2], argv[3]);
	pmix_info_t name = info(argv[1], &job_size, PMIX_UINT32);
	if (me.rank == 0)
		CHECK(PMIx_Publish(&name, 1));
	CHECK(look_up(argv[2], true));
	bool first = strcmp(argv[1], argv[2]) < 0;
	both[!first] = me;
	both[first] = other;
	both[0].rank = both[1].rank = PMIX_RANK_WILDCARD;
	for (int i = 3; i < argc; i++)
		act(argv[i]);
	return finish();
}
