/*
 * Ranks that do not keep in step.
 *
 * discord collect    the last node's ranks do not collect data, and the others do
 * discord cycle      every rank fences with its right neighbour, and then with its left
 * discord retry      all but the last node's ranks time out in a fence, and try again
 * discord staggered  ranks finalize and exit half a second apart
 * discord slow       the last rank comes to the fence six seconds late
 */
#include "rank.h"

static bool on_last_node(void)
{
	return env_number("SLURM_NODEID") == env_number("SLURM_STEP_NUM_NODES") - 1;
}

static void tell(pmix_status_t status)
{
	const char *verdict = status == PMIX_SUCCESS ? "passed" : status == PMIX_ERR_TIMEOUT ? "timed out in" : "failed";

	printf("rank %u %s the fence\n", me.rank, verdict);
}

static void fence_with(pmix_rank_t other)
{
	pmix_proc_t pair[] = {me, peer(other % job_size)};

	CHECK(PMIx_Fence(pair, 2, NULL, 0));
}

static void retry(void)
{
	pmix_info_t timeout = info(PMIX_TIMEOUT, &(int){2}, PMIX_INT);
	char mark[PMIX_MAX_NSLEN + 32];

	if (!on_last_node())
		tell(PMIx_Fence(NULL, 0, &timeout, 1));
	/* The latecomers wait until every other rank has had its answer. */
	snprintf(mark, sizeof(mark), "%s.%u", me.nspace, me.rank);
	fclose(fopen(mark, "w"));
	for (pmix_rank_t rank = 0; on_last_node() && rank < job_size; rank++) {
		snprintf(mark, sizeof(mark), "%s.%u", me.nspace, rank);
		while (access(mark, F_OK))
			usleep(50000);
	}
	put_pattern("retry", 0, 64);
	collect(NULL, 0);
	for (pmix_rank_t rank = 0; rank < job_size; rank++)
		expect_collected(rank, "retry", 64);
}

int main(int argc, char **argv)
{
	if (argc != 2)
		FAIL("bad arguments");
	start();
	barrier();
	if (!strcmp(argv[1], "collect")) {
		pmix_info_t with_data = flag(PMIX_COLLECT_DATA);

		put_pattern("discord", 0, 64);
		tell(on_last_node() ? PMIx_Fence(NULL, 0, NULL, 0) : PMIx_Fence(NULL, 0, &with_data, 1));
	} else if (!strcmp(argv[1], "cycle")) {
		fence_with(me.rank + 1);
		fence_with(me.rank + job_size - 1);
	} else if (!strcmp(argv[1], "retry")) {
		retry();
	} else if (!strcmp(argv[1], "staggered")) {
		usleep(me.rank * 500000);
	} else if (!strcmp(argv[1], "slow")) {
		sleep(me.rank == job_size - 1 ? 6 : 0);
		barrier();
	} else {
		FAIL("bad arguments");
	}
	return finish();
}
