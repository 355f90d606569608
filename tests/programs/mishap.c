/*
 * The last rank goes, and the others enter a fence that includes it.
 *
 * mishap before-init CODE    it exits without PMIx_Init
 * mishap unfinalized CODE    it exits after PMIx_Init
 * mishap finalized CODE      it finalizes and exits
 * mishap killed SIGNAL       it is killed before the fence
 * mishap in-fence SIGNAL     it is killed in the fence, which rank 0 enters late
 */
#include "rank.h"

#include <signal.h>
#include <sys/resource.h>
#include <time.h>

static void announce(void)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	printf("goes at %ld.%09ld\n", now.tv_sec, now.tv_nsec);
	fflush(stdout);
}

/* Without a callback, libpmix 7 blocks. */
static void ignore(pmix_status_t status, void *context)
{
	(void)status, (void)context;
}

static _Noreturn void go(const char *how, int number)
{
	if (!strcmp(how, "before-init")) {
		announce();
		exit(number);
	}
	start();
	barrier();
	if (!strcmp(how, "finalized")) {
		/* libpmix drops it from the others' fence a moment before it exits. */
		usleep(200000);
		CHECK(PMIx_Finalize(NULL, 0));
		usleep(50000);
	}
	if (!strcmp(how, "in-fence")) {
		CHECK(PMIx_Fence_nb(NULL, 0, NULL, 0, ignore, NULL));
		usleep(300000);
	}
	announce();
	if (!strcmp(how, "killed") || !strcmp(how, "in-fence")) {
		setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
		raise(number);
	}
	_exit(number);
}

int main(int argc, char **argv)
{
	if (argc != 3)
		FAIL("bad arguments");
	if (env_number("SLURM_PROCID") == env_number("SLURM_NTASKS") - 1)
		go(argv[1], atoi(argv[2]));

	start();
	if (strcmp(argv[1], "before-init"))
		barrier();
	if (!strcmp(argv[1], "in-fence") && me.rank == 0)
		sleep(15);
	pmix_status_t status = PMIx_Fence(NULL, 0, NULL, 0);
	printf("rank %u %s the fence: %s\n", me.rank, status == PMIX_SUCCESS ? "passed" : "failed",
	       PMIx_Error_string(status));
	return finish();
}
