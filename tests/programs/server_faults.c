/*
 * The last rank troubles its node's server. All modes but many-keys need libfaulty.c.
 *
 * server_faults crash            the server crashes, and all enter a fence
 * server_faults block SECONDS    its thread sleeps, and all enter a fence
 * server_faults spin SECONDS     its thread uses the CPU, and all enter a fence
 * server_faults wait SECONDS     its thread waits for another that does, and all enter a fence
 * server_faults disk SECONDS     its thread is in disk wait, and all enter a fence
 * server_faults leave SECONDS    it uses the CPU while its ranks leave; then other nodes get their values
 * server_faults rewrite SECONDS  the same, but for values from a second commit, which may have been lost
 * server_faults many-keys COUNT  it is sent that many keys while the node's other ranks leave
 */
#include "feature.h"

#include <time.h>

enum { SIZE = 1024, HEAD_START = 300000 };

static void ignore(pmix_status_t status, void *context)
{
	(void)status, (void)context;
}

static bool is_last(void)
{
	return me.rank == job_size - 1;
}

static bool on_last_node(void)
{
	return env_number("SLURM_NODEID") == env_number("SLURM_STEP_NUM_NODES") - 1;
}

/* Returns on every rank once the fault has begun. */
static void cause(const char *fault)
{
	static pmix_info_t request;

	barrier();
	usleep(HEAD_START);
	if (is_last()) {
		request = info(fault, &number, PMIX_UINT32);
		struct timespec time;
		clock_gettime(CLOCK_REALTIME, &time);
		printf("the fault begins at %ld.%09ld\n", time.tv_sec, time.tv_nsec);
		CHECK(PMIx_Publish_nb(&request, 1, ignore, NULL));
	}
	usleep(HEAD_START);
}

static void crash(void)
{
	cause("fault.crash");
	barrier();
}

static void block(void)
{
	cause("fault.block");
	barrier();
}

static void spin(void)
{
	cause("fault.spin");
	barrier();
}

static void wait_for_thread(void)
{
	cause("fault.wait");
	barrier();
}

static void disk_wait(void)
{
	cause("fault.disk");
	barrier();
}

static void expect_everyones(const char *key)
{
	for (pmix_rank_t rank = 0; rank < job_size; rank++)
		ENSURE(has_pattern(rank, key, 0, SIZE, info(PMIX_TIMEOUT, &(int){40}, PMIX_INT)));
}

static void leave(void)
{
	put_pattern("first", 0, SIZE);
	cause("fault.spin");
	if (on_last_node())
		return;
	sleep(number + 1);
	expect_everyones("first");
}

static void rewrite(void)
{
	pmix_proc_t last = peer(job_size - 1);
	pmix_value_t *value;

	put_pattern("first", 0, SIZE);
	barrier();
	put_pattern("second", 0, SIZE);
	cause("fault.spin");
	if (on_last_node())
		return;
	sleep(number + 1);
	pmix_status_t status = PMIx_Get(&last, "second", NULL, 0, &value);
	printf("the second value is %s\n", status == PMIX_SUCCESS ? "served" : "lost");
}

static void many_keys(void)
{
	put_pattern("first", 0, SIZE);
	for (unsigned i = 0; is_last() && i < number; i++) {
		pmix_key_t key;
		snprintf(key, sizeof key, "key-%u", i);
		CHECK(PMIx_Put(PMIX_GLOBAL, key, &(pmix_value_t){.type = PMIX_UINT32, .data.uint32 = i}));
	}
	barrier();
	if (is_last()) {
		CHECK(PMIx_Commit());
		return;
	}
	usleep(HEAD_START);
	if (on_last_node())
		return;
	sleep(3);
	ENSURE(has_pattern(job_size - 2, "first", 0, SIZE, info(PMIX_TIMEOUT, &(int){100}, PMIX_INT)));
}

int main(int argc, char **argv)
{
	static const struct mode modes[] = {
		{"crash", crash}, {"block", block}, {"spin", spin}, {"wait", wait_for_thread},
		{"disk", disk_wait}, {"leave", leave}, {"rewrite", rewrite}, {"many-keys", many_keys}, {0},
	};
	return run_mode(argc, argv, modes);
}
