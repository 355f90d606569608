/* names MODE: publishes, looks up and connects. For two ranks a node, in blocks, on three nodes or more. */
#include "feature.h"

static pmix_status_t publish(const char *key, pmix_data_range_t range, pmix_persistence_t persistence)
{
	pmix_info_t entries[] = {info(key, &me.rank, PMIX_UINT32), info(PMIX_RANGE, &range, PMIX_DATA_RANGE),
				 info(PMIX_PERSISTENCE, &persistence, PMIX_PERSIST)};
	return PMIx_Publish(entries, 3);
}

/* With seconds, it waits that long for the name. A name's value is its owner's rank. */
static pmix_status_t look_up(const char *key, pmix_rank_t owner, int seconds)
{
	pmix_info_t waiting[] = {info(PMIX_WAIT, &(int){0}, PMIX_INT), info(PMIX_TIMEOUT, &seconds, PMIX_INT)};
	pmix_pdata_t found = {0};

	strncpy(found.key, key, PMIX_MAX_KEYLEN);
	pmix_status_t status = PMIx_Lookup(&found, 1, seconds ? waiting : NULL, seconds ? 2 : 0);
	if (status == PMIX_SUCCESS)
		ENSURE(found.value.type == PMIX_UINT32 && found.value.data.uint32 == owner && found.proc.rank == owner);
	return status;
}

static void life_of_a_name(const struct set *set)
{
	pmix_rank_t owner = set->procs[set->count - 1].rank;

	if (me.rank == owner) {
		usleep(300000);
		CHECK(publish("service", PMIX_RANGE_SESSION, PMIX_PERSIST_SESSION));
	}
	CHECK(look_up("service", owner, 30));
	CHECK(PMIx_Fence(set->procs, set->count, NULL, 0));
	if (me.rank == owner)
		CHECK(PMIx_Unpublish((char *[]){"service", NULL}, NULL, 0));
	CHECK(PMIx_Fence(set->procs, set->count, NULL, 0));
	EXPECT(PMIX_ERR_NOT_FOUND, look_up("service", owner, 0));
}

static void connect_and_part(const struct set *set)
{
	for (int round = 0; round < 3; round++) {
		CHECK(PMIx_Connect(set->procs, set->count, NULL, 0));
		CHECK(PMIx_Disconnect(set->procs, set->count, NULL, 0));
	}
}

static void basic(void)
{
	struct set all = ranks_from(0, 1);
	life_of_a_name(&all);
}

static void connect_halves(void)
{
	struct set half = ranks_from(me.rank % 2, 2);
	connect_and_part(&half);
}

static void refusals(void)
{
	if (me.rank == 0)
		CHECK(publish("taken", PMIX_RANGE_SESSION, PMIX_PERSIST_SESSION));
	barrier();
	EXPECT(PMIX_ERR_DUPLICATE_KEY, publish("taken", PMIX_RANGE_SESSION, PMIX_PERSIST_SESSION));
	if (me.rank != 0)
		EXPECT(PMIX_ERR_NOT_FOUND, PMIx_Unpublish((char *[]){"taken", NULL}, NULL, 0));
	EXPECT(PMIX_ERR_TIMEOUT, look_up("never", 0, 1));
	CHECK(look_up("taken", 0, 0));

	pmix_info_t garbage = info(PMIX_RANGE, &(pmix_data_range_t){0x7f}, PMIX_DATA_RANGE);
	pmix_pdata_t found = {.key = "taken"};
	CHECK(PMIx_Lookup(&found, 1, &garbage, 1));
	pmix_info_t narrow = info(PMIX_RANGE, &(pmix_data_range_t){PMIX_RANGE_LOCAL}, PMIX_DATA_RANGE);
	CHECK(PMIx_Lookup(&found, 1, &narrow, 1));
	narrow.flags |= PMIX_INFO_REQD;
	EXPECT(me.rank < 2 ? PMIX_SUCCESS : PMIX_ERR_NOT_FOUND, PMIx_Lookup(&found, 1, &narrow, 1));
	garbage.flags |= PMIX_INFO_REQD;
	EXPECT(PMIX_ERR_NOT_SUPPORTED, PMIx_Lookup(&found, 1, &garbage, 1));
	barrier();
}

static void ranges(void)
{
	if (me.rank == 2) {
		CHECK(publish("process", PMIX_RANGE_PROC_LOCAL, PMIX_PERSIST_APP));
		CHECK(publish("node", PMIX_RANGE_LOCAL, PMIX_PERSIST_APP));
		CHECK(publish("step", PMIX_RANGE_NAMESPACE, PMIX_PERSIST_APP));
	}
	barrier();
	EXPECT(me.rank == 2 ? PMIX_SUCCESS : PMIX_ERR_NOT_FOUND, look_up("process", 2, 0));
	EXPECT(me.rank / 2 == 1 ? PMIX_SUCCESS : PMIX_ERR_NOT_FOUND, look_up("node", 2, 0));
	CHECK(look_up("step", 2, 0));
	barrier();
}

/* Ranks 0 and 1 leave, and with them the first node. */
static void after_the_first_node(void)
{
	struct set rest = ranks_from(2, 1);

	if (me.rank == 0) {
		CHECK(publish("mortal", PMIX_RANGE_SESSION, PMIX_PERSIST_PROC));
		CHECK(publish("lasting", PMIX_RANGE_SESSION, PMIX_PERSIST_APP));
		CHECK(publish("read once", PMIX_RANGE_SESSION, PMIX_PERSIST_FIRST_READ));
	}
	if (!rest.has_me)
		return;
	await_exit(0);
	await_exit(1);
	sleep(1);
	EXPECT(PMIX_ERR_NOT_FOUND, look_up("mortal", 0, 0));
	CHECK(look_up("lasting", 0, 0));
	if (me.rank == 2)
		CHECK(look_up("read once", 0, 0));
	life_of_a_name(&rest);
	EXPECT(PMIX_ERR_NOT_FOUND, look_up("read once", 0, 0));
	connect_and_part(&rest);
	CHECK(construct("rest", &rest, NULL));
	CHECK(PMIx_Group_destruct("rest", NULL, 0));
}

int main(int argc, char **argv)
{
	static const struct mode modes[] = {
		{"basic", basic}, {"connect", connect_halves}, {"refusals", refusals},
		{"ranges", ranges}, {"after-first", after_the_first_node}, {0},
	};
	return run_mode(argc, argv, modes);
}
