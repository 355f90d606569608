/*
 * many_sets FENCES SETS   Fences in turn over SETS different sets of ranks. Each holds rank 0, which
 *                         prints its slurmstepd's resident memory after every tenth of the fences.
 */
#include "rank.h"

static long stepd_kib(void)
{
	char path[64];
	long pages;

	snprintf(path, sizeof(path), "/proc/%d/statm", getppid());
	FILE *statm = fopen(path, "r");
	if (!statm || fscanf(statm, "%*d %ld", &pages) != 1)
		FAIL("cannot read %s", path);
	fclose(statm);
	return pages * (getpagesize() / 1024);
}

int main(int argc, char **argv)
{
	pmix_proc_t members[32];

	if (argc != 3)
		FAIL("bad arguments");
	unsigned fences = atoi(argv[1]), sets = atoi(argv[2]);
	start();
	if (fences < 10 || job_size > 32 || !sets || sets >= 1u << (job_size - 1))
		FAIL("%u ranks cannot make %u fences over %u sets", job_size, fences, sets);
	for (unsigned fence = 0; fence < fences; fence++) {
		/* An odd factor spreads the sets over all ranks, and keeps them different. */
		uint32_t mask = (fence % sets + 1) * 40503 << 1 | 1;
		size_t count = 0;

		for (pmix_rank_t rank = 0; rank < job_size; rank++)
			if (mask >> rank & 1)
				members[count++] = peer(rank);
		if (mask >> me.rank & 1)
			CHECK(PMIx_Fence(members, count, NULL, 0));
		if (me.rank == 0 && (fence + 1) % (fences / 10) == 0)
			printf("memory %u %ld\n", fence + 1, stepd_kib());
	}
	barrier();
	return finish();
}
