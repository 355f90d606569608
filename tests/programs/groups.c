/* groups MODE [NUMBER]: constructs and destructs groups. */
#include "feature.h"

enum { SIZE = 300, OVERLAPPING = 3 };

/* libpmix 4 gives no id to a group within one node, so every set here spans nodes. */
static void ids(void)
{
	struct set sets[] = {ranks_from(0, 1), ranks_from(me.rank % 2, 2)};
	const char *names[] = {"all", me.rank % 2 ? "odd" : "even"};
	size_t id[2] = {0};

	for (int i = 0; i < 2; i++) {
		CHECK(construct(names[i], &sets[i], &id[i]));
		printf("group %s %zu\n", names[i], id[i]);
	}
	ENSURE(id[0] != id[1]);
	for (int i = 0; i < 2; i++)
		CHECK(PMIx_Group_destruct(names[i], NULL, 0));
	barrier();
}

static void member_data(void)
{
	struct set half = ranks_from(me.rank % 2, 2);
	const char *name = me.rank % 2 ? "odd" : "even";

	put_pattern("before", 0, SIZE);
	CHECK(construct(name, &half, NULL));
	for (size_t i = 0; i < half.count; i++)
		ENSURE(has_pattern(half.procs[i].rank, "before", 0, SIZE, flag(PMIX_IMMEDIATE)));
	CHECK(PMIx_Group_destruct(name, NULL, 0));
	barrier();
}

/* As Open MPI does it: a value that is filed under the group's context id. */
static void group_info(void)
{
	struct set all = ranks_from(0, 1);
	pmix_info_t mine = info("test.member", &(size_t){me.rank + 100}, PMIX_SIZE), *results;
	pmix_data_array_t array = {PMIX_INFO, 1, &mine};
	pmix_info_t directives[] = {flag(PMIX_GROUP_ASSIGN_CONTEXT_ID), info(PMIX_GROUP_INFO, &array, PMIX_DATA_ARRAY)};
	size_t count;

	CHECK(PMIx_Group_construct("all", all.procs, all.count, directives, 2, &results, &count));
	const pmix_value_t *id = find(results, count, PMIX_GROUP_CONTEXT_ID);
	ENSURE(id);
	pmix_info_t qualifiers[] = {info(PMIX_GROUP_CONTEXT_ID, &id->data.size, PMIX_SIZE),
				    info(PMIX_TIMEOUT, &(int){10}, PMIX_INT)};
	qualifiers[0].flags |= PMIX_INFO_QUALIFIER;
	for (size_t i = 0; i < all.count; i++) {
		pmix_value_t *value;
		if (i == me.rank)
			continue;
		CHECK(PMIx_Get(&all.procs[i], "test.member", qualifiers, 2, &value));
		ENSURE(value->data.size == i + 100);
	}
	barrier();
}

static void group_ranks(void)
{
	struct set half = ranks_from(me.rank % 2, 2);
	pmix_proc_t group = {.rank = PMIX_RANK_WILDCARD};
	pmix_value_t mine = {.type = PMIX_UINT32, .data.uint32 = me.rank}, *theirs;
	pmix_key_t key = "job rank";

	strcpy(group.nspace, me.rank % 2 ? "odd" : "even");
	CHECK(construct(group.nspace, &half, NULL));
	CHECK(PMIx_Put(PMIX_GLOBAL, key, &mine));
	CHECK(PMIx_Commit());
	/* libpmix 4 translates group ranks in fences only, and 5 in gets only. */
	if (PMIX_VERSION_MAJOR == 5)
		collect(half.procs, half.count);
	else
		collect(&group, 1);
	for (size_t i = 0; i < half.count; i++) {
		group.rank = i;
		CHECK(PMIx_Get(PMIX_VERSION_MAJOR == 4 ? &half.procs[i] : &group, key, NULL, 0, &theirs));
		ENSURE(theirs->data.uint32 == half.procs[i].rank);
	}
	CHECK(PMIx_Group_destruct(group.nspace, NULL, 0));
	barrier();
}

static void *cycle_without(void *outsider)
{
	struct set set = ranks(0, 1, (uintptr_t)outsider);
	char name[64];

	for (unsigned round = 0; set.has_me && round < number; round++) {
		size_t id = 0;
		snprintf(name, sizeof name, "without-%u-%u", (unsigned)(uintptr_t)outsider, round);
		CHECK(construct(name, &set, &id));
		printf("group %s %zu\n", name, id);
		CHECK(PMIx_Group_destruct(name, NULL, 0));
	}
	return NULL;
}

static void overlap(void)
{
	pthread_t threads[OVERLAPPING];

	for (uintptr_t i = 0; i < OVERLAPPING; i++)
		ENSURE(!pthread_create(&threads[i], NULL, cycle_without, (void *)i));
	for (int i = 0; i < OVERLAPPING; i++)
		pthread_join(threads[i], NULL);
	barrier();
}

static void cycles(void)
{
	struct set all = ranks_from(0, 1);

	for (unsigned round = 0; round < number; round++) {
		CHECK(construct("again", &all, NULL));
		CHECK(PMIx_Group_destruct("again", NULL, 0));
	}
}

/* For SLURM_PMIX_MAX_GROUPS=2. */
static void run_out(void)
{
	struct set all = ranks_from(0, 1);

	CHECK(construct("first", &all, NULL));
	CHECK(construct("second", &all, NULL));
	EXPECT(PMIX_ERR_OUT_OF_RESOURCE, construct("third", &all, NULL));
	CHECK(PMIx_Group_destruct("first", NULL, 0));
	CHECK(construct("fourth", &all, NULL));
}

static void destruct_twice(void)
{
	struct set all = ranks_from(0, 1);

	CHECK(construct("once", &all, NULL));
	CHECK(PMIx_Group_destruct("once", NULL, 0));
	EXPECT(PMIX_ERR_NOT_FOUND, PMIx_Group_destruct("once", NULL, 0));
	barrier();
}

/* For three ranks on three nodes. The last leaves rank 1 out. */
static void disagree(void)
{
	struct set set = ranks_from(0, me.rank == 2 ? 2 : 1);

	EXPECT(PMIX_ERR_BAD_PARAM, construct("disputed", &set, NULL));
	barrier();
}

static void within_a_node(void)
{
	struct set all = ranks_from(0, 1);

	for (int round = 0; round < 20; round++) {
		CHECK(construct("local", &all, NULL));
		CHECK(PMIx_Group_destruct("local", NULL, 0));
	}
}

static int is_complete;

static void on_group_event(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t *infos, size_t count,
			   pmix_info_t *results, size_t result_count, pmix_event_notification_cbfunc_fn_t done, void *context)
{
	(void)id, (void)infos, (void)count, (void)results, (void)result_count;
	if (code == PMIX_GROUP_CONSTRUCT_COMPLETE)
		__atomic_store_n(&is_complete, 1, __ATOMIC_SEQ_CST);
	else if (me.rank != 0)
		CHECK(PMIx_Group_join_nb("invited", source, PMIX_GROUP_ACCEPT, NULL, 0, NULL, NULL));
	done(PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, context);
}

/* libpmix makes this group with events alone, so the host first hears of it at the destruct. */
static void invite(void)
{
	struct set all = ranks_from(0, 1);
	pmix_status_t codes[] = {PMIX_GROUP_INVITED, PMIX_GROUP_CONSTRUCT_COMPLETE};
	pmix_info_t *results;
	size_t count;

	ENSURE(PMIx_Register_event_handler(codes, 2, NULL, 0, on_group_event, NULL, NULL) >= 0);
	barrier();
	if (me.rank == 0)
		CHECK(PMIx_Group_invite("invited", all.procs, all.count, NULL, 0, &results, &count));
	while (me.rank != 0 && !__atomic_load_n(&is_complete, __ATOMIC_SEQ_CST))
		usleep(10000);
	CHECK(PMIx_Group_destruct("invited", NULL, 0));
	EXPECT(PMIX_ERR_NOT_FOUND, PMIx_Group_destruct("invited", NULL, 0));
	barrier();
}

int main(int argc, char **argv)
{
	static const struct mode modes[] = {
		{"ids", ids}, {"data", member_data}, {"info", group_info}, {"ranks", group_ranks},
		{"overlap", overlap}, {"cycles", cycles}, {"run-out", run_out}, {"twice", destruct_twice},
		{"disagree", disagree}, {"local", within_a_node}, {"invite", invite}, {0},
	};
	return run_mode(argc, argv, modes);
}
