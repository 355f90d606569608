/* signals NUMBER...   Every rank waits for each of these signals in turn, and enters a fence after each. */
#include "rank.h"

#include <signal.h>

int main(int argc, char **argv)
{
	sigset_t set;

	/* Before PMIx_Init, so that libpmix's thread blocks them too. */
	sigfillset(&set);
	sigprocmask(SIG_BLOCK, &set, NULL);
	start();
	barrier();
	for (int i = 1; i < argc; i++) {
		int number = atoi(argv[i]);

		printf("rank %u expects signal %d.\n", me.rank, number);
		sigemptyset(&set);
		sigaddset(&set, number);
		if (sigwait(&set, &number))
			FAIL("cannot wait for signal %s", argv[i]);
		barrier();
	}
	return finish();
}
