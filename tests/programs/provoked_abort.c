/* The last rank dies of SIGSEGV, and rank 0 aborts with code 14 just before, as if its news had been faster. */
#include "rank.h"

#include <signal.h>
#include <sys/resource.h>

int main(void)
{
	start();
	barrier();
	if (me.rank == 0)
		PMIx_Abort(14, "a peer's connection was reset", NULL, 0);
	if (me.rank == job_size - 1) {
		setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
		usleep(20000);
		raise(SIGSEGV);
	}
	for (;;)
		pause();
}
