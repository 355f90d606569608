/*
 * values ROUNDS   fences that overwrite values of many types, and in the later half of the ranks one of 1 MiB
 *
 * Rank 0 prints how much its slurmstepd grew in the second half of the rounds. Its node should have no
 * large value, since libpmix 4 loses a copy of a node's own data at each fence.
 */
#include "rank.h"

enum { MIB = 1 << 20, LONG_TEXT = 10000, VALUES = 9 };

/* Bytes stand between the other types, which are read another way. */
static void make_values(pmix_info_t values[VALUES], pmix_rank_t rank, unsigned round)
{
	static char long_text[LONG_TEXT];
	uint32_t number = rank << 20 | round;
	pmix_proc_t proc = peer(number);
	char text[32];

	snprintf(text, sizeof text, "%u of %u", round, rank);
	memset(long_text, 'a' + (rank + round) % 26, LONG_TEXT - 1);
	pmix_info_t inner[] = {info("number", &number, PMIX_UINT32), info("text", text, PMIX_STRING)};
	values[0] = info("number", &number, PMIX_UINT32);
	values[1] = info("bytes", &(pmix_byte_object_t){text, strlen(text)}, PMIX_BYTE_OBJECT);
	values[2] = info("text", text, PMIX_STRING);
	values[3] = info("no bytes", &(pmix_byte_object_t){0}, PMIX_BYTE_OBJECT);
	values[4] = info("negative", &(int64_t){-(int64_t)number << 30}, PMIX_INT64);
	values[5] = info("truth", &(bool){rank % 2}, PMIX_BOOL);
	values[6] = info("long text", long_text, PMIX_STRING);
	values[7] = info("process", &proc, PMIX_PROC);
	values[8] = info("array", &(pmix_data_array_t){PMIX_INFO, 2, inner}, PMIX_DATA_ARRAY);
}

/* Such a value takes a way of its own through the store. Clients of libpmix 4 cannot get one. */
#if PMIX_VERSION_MAJOR >= 5
static pmix_info_t qualifier(void)
{
	pmix_info_t made = info("which", "this", PMIX_STRING);

	PMIX_INFO_SET_QUALIFIER(&made);
	return made;
}

static void put_qualified(void)
{
	pmix_info_t parts[] = {info("qualified", &me.rank, PMIX_UINT32), qualifier()};
	pmix_info_t whole = info(PMIX_QUALIFIED_VALUE, &(pmix_data_array_t){PMIX_INFO, 2, parts}, PMIX_DATA_ARRAY);

	CHECK(PMIx_Put(PMIX_GLOBAL, whole.key, &whole.value));
}

static void expect_qualified(pmix_proc_t owner)
{
	pmix_info_t directives[] = {qualifier(), flag(PMIX_IMMEDIATE)};
	pmix_value_t *value;

	CHECK(PMIx_Get(&owner, "qualified", directives, 2, &value));
	if (value->data.uint32 != owner.rank)
		FAIL("rank %u's qualified value is %s", owner.rank, PMIx_Value_string(value));
}
#else
#define put_qualified()
#define expect_qualified(owner)
#endif

static void expect_values(pmix_rank_t rank, unsigned round)
{
	pmix_info_t expected[VALUES], immediate = flag(PMIX_IMMEDIATE);
	pmix_proc_t owner = peer(rank);
	pmix_value_t *value;

	make_values(expected, rank, round);
	for (int i = 0; i < VALUES; i++) {
		CHECK(PMIx_Get(&owner, expected[i].key, &immediate, 1, &value));
		if (PMIx_Value_compare(value, &expected[i].value) != PMIX_EQUAL)
			FAIL("rank %u's %s is %s", rank, expected[i].key, PMIx_Value_string(value));
	}
	expect_qualified(owner);
	if (rank >= job_size / 2 && !has_pattern(rank, "large", round, MIB, immediate))
		FAIL("rank %u's large value is not its last", rank);
}

int main(int argc, char **argv)
{
	unsigned rounds = argc == 2 ? atoi(argv[1]) : 0;
	pmix_info_t values[VALUES];

	start();
	if (!rounds)
		FAIL("bad arguments");
	put_qualified();
	for (unsigned round = 0; round < rounds; round++) {
		make_values(values, me.rank, round);
		for (int i = 0; i < VALUES; i++)
			CHECK(PMIx_Put(PMIX_GLOBAL, values[i].key, &values[i].value));
		CHECK(PMIx_Commit());
		if (me.rank >= job_size / 2)
			put_pattern("large", round, MIB);
		collect(NULL, 0);
	}
	for (unsigned distance = 1; distance < job_size; distance++)
		expect_values((me.rank + distance) % job_size, rounds - 1);
	barrier();
	return finish();
}
