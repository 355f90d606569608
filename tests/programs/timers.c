/*
 * Collectives with a timeout, for which libpmix runs timers of its own. Each mode ends with a fence.
 *
 * timers connect            a connect succeeds, and its timeout passes afterwards
 * timers group              the same for a group
 * timers late-group         the last rank is too late for a group
 * timers late-connect MS    the last rank comes to a connect about when the others give up
 * timers paced-connect      the first and the last rank connect; all but the first wait for the file "go"
 * timers death MS           rank 1 dies shortly before a fence times out; the step must recover
 */
#include "feature.h"

static pmix_info_t timeout(unsigned seconds)
{
	return info(PMIX_TIMEOUT, &(int){seconds}, PMIX_INT);
}

static bool is_last(void)
{
	return me.rank == job_size - 1;
}

static pmix_status_t construct_within(unsigned seconds)
{
	struct set all = ranks_from(0, 1);
	pmix_info_t limit = timeout(seconds), *results;
	size_t count;

	return PMIx_Group_construct("timed", all.procs, all.count, &limit, 1, &results, &count);
}

static void connect_in_time(void)
{
	pmix_proc_t all = peer(PMIX_RANK_WILDCARD);
	pmix_info_t limit = timeout(2);

	barrier();
	CHECK(PMIx_Connect(&all, 1, &limit, 1));
	sleep(3);
	barrier();
}

static void group_in_time(void)
{
	barrier();
	CHECK(construct_within(2));
	sleep(3);
	barrier();
}

static void late_group(void)
{
	barrier();
	if (is_last())
		sleep(3);
	printf("rank %u: %s\n", me.rank, PMIx_Error_string(construct_within(1)));
	barrier();
}

/* Either result is right when the last arrival and the timeout are this close. */
static void race_to_connect(unsigned seconds)
{
	pmix_proc_t pair[] = {peer(0), peer(job_size - 1)};
	pmix_info_t limit = timeout(seconds);
	pmix_status_t status = me.rank == 0 || is_last() ? PMIx_Connect(pair, 2, &limit, 1) : PMIX_SUCCESS;

	if (status != PMIX_SUCCESS && status != PMIX_ERR_TIMEOUT)
		FAIL("connect: %s", PMIx_Error_string(status));
	barrier();
}

static void late_connect(void)
{
	barrier();
	if (is_last())
		usleep(number * 1000);
	race_to_connect(1);
}

static void paced_connect(void)
{
	barrier();
	printf("rank %u waits\n", me.rank);
	while (me.rank != 0 && access("go", F_OK))
		usleep(10000);
	race_to_connect(3);
}

static void death(void)
{
	struct set survivors = ranks(0, 1, 1);
	pmix_info_t limit = timeout(2);

	barrier();
	if (me.rank == 1) {
		usleep(number * 1000);
		raise(SIGKILL);
	}
	/* Some versions of libpmix tell only one rank of a node that the fence failed. */
	PMIx_Fence(NULL, 0, &limit, 1);
	sleep(1);
	CHECK(PMIx_Fence(survivors.procs, survivors.count, NULL, 0));
}

int main(int argc, char **argv)
{
	static const struct mode modes[] = {
		{"connect", connect_in_time}, {"group", group_in_time}, {"late-group", late_group},
		{"late-connect", late_connect}, {"paced-connect", paced_connect}, {"death", death}, {0},
	};
	return run_mode(argc, argv, modes);
}
