/*
 * The last rank never enters the fence that the others wait in.
 *
 * straggler connected    it stops after PMIx_Init
 * straggler unconnected  it stops before
 */
#include "rank.h"

int main(int argc, char **argv)
{
	if (argc != 2)
		FAIL("bad arguments");
	bool last = env_number("SLURM_PROCID") == env_number("SLURM_NTASKS") - 1;

	if (!last || !strcmp(argv[1], "connected")) {
		start();
		printf("rank %u waits\n", me.rank);
	}
	if (!last && PMIx_Fence(NULL, 0, NULL, 0) == PMIX_SUCCESS)
		printf("rank %u passed the fence\n", me.rank);
	/* Only the plugin or scancel can end the step now. */
	for (;;)
		pause();
}
