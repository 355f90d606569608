/*
 * two_victims   Ranks 0 to 3 share a node. All but rank 3 enter a fence among themselves, in which the
 *               test kills ranks 2 and 3. Then the survivors of the whole job fence.
 */
#include "feature.h"

enum { NEIGHBOURS = 4 };

int main(void)
{
	start();
	struct set all = ranks_from(0, 1), survivors = {0};
	for (size_t i = 0; i < all.count; i++)
		if (i != 2 && i != 3)
			survivors.procs[survivors.count++] = all.procs[i];

	barrier();
	printf("rank %u is process %d\n", me.rank, getpid());
	if (me.rank < NEIGHBOURS - 1)
		PMIx_Fence(all.procs, NEIGHBOURS, NULL, 0);
	while (me.rank == 2 || me.rank == 3)
		pause();
	CHECK(PMIx_Fence(survivors.procs, survivors.count, NULL, 0));
	return finish();
}
