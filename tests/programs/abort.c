/* abort RANK CODE MESSAGE: that rank, or "all", aborts while the others wait in a fence. */
#include "rank.h"

int main(int argc, char **argv)
{
	if (argc != 4)
		FAIL("bad arguments");
	start();
	barrier();
	if (!strcmp(argv[1], "all") || me.rank == (pmix_rank_t)atoi(argv[1]))
		PMIx_Abort(atoi(argv[2]), argv[3], NULL, 0);
	else
		PMIx_Fence(NULL, 0, NULL, 0);
	/* Only the plugin can end the step now. */
	for (;;)
		pause();
}
