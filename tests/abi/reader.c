/* The last rank of large_step's job. It checks what libpmix says of itself and of ranks far away. */
#include "rank.h"

enum { NODES = 1000, RANKS_ON_A_NODE = 100, RANKS = NODES * RANKS_ON_A_NODE };

static pmix_value_t *get(pmix_rank_t rank, const char *key)
{
	pmix_proc_t owner = peer(rank);
	pmix_info_t here = flag(PMIX_IMMEDIATE);
	pmix_value_t *value;

	pmix_status_t status = PMIx_Get(&owner, key, &here, 1, &value);
	if (status != PMIX_SUCCESS)
		FAIL("get of rank %u's %s: %s", rank, key, PMIx_Error_string(status));
	return value;
}

static void expect_number(pmix_rank_t rank, const char *key, uint32_t expected)
{
	pmix_value_t *value = get(rank, key);
	uint32_t found = value->type == PMIX_UINT16 ? value->data.uint16 : value->data.uint32;

	if (found != expected)
		FAIL("rank %u's %s is %u, not %u", rank, key, found, expected);
}

static void expect_host(pmix_rank_t rank)
{
	pmix_value_t *value = get(rank, PMIX_HOSTNAME);
	char expected[32];

	snprintf(expected, sizeof expected, "node%u", rank / RANKS_ON_A_NODE);
	if (value->type != PMIX_STRING || strcmp(value->data.string, expected))
		FAIL("rank %u is not on %s", rank, expected);
}

int main(void)
{
	start();
	expect_number(PMIX_RANK_WILDCARD, PMIX_JOB_SIZE, RANKS);
	expect_number(PMIX_RANK_WILDCARD, PMIX_NUM_NODES, NODES);
	expect_number(PMIX_RANK_WILDCARD, PMIX_LOCAL_SIZE, RANKS_ON_A_NODE);
	expect_number(me.rank, PMIX_LOCAL_RANK, RANKS_ON_A_NODE - 1);
	expect_number(me.rank, PMIX_NODEID, NODES - 1);
	expect_number(me.rank, PMIX_APPNUM, 0);
	expect_number(me.rank, PMIX_GLOBAL_RANK, RANKS - 1);
	for (pmix_rank_t rank = 0; rank < RANKS; rank += RANKS / 9) {
		expect_host(rank);
		expect_number(rank, PMIX_LOCAL_RANK, rank % RANKS_ON_A_NODE);
		/* A client of libpmix 4 cannot read another node's id, whatever its host provides. */
		if (PMIX_VERSION_MAJOR >= 5)
			expect_number(rank, PMIX_NODEID, rank / RANKS_ON_A_NODE);
	}
	printf("store %s\n", getenv("PMIX_GDS_MODULE"));
	return finish();
}
