/*
 * late_get FILE   Every rank puts a value that no fence carries. The ranks of the first node wait until
 *                 FILE exists and then get all values. The other ranks exit at once.
 */
#include "rank.h"

enum { SIZE = 1024 };

int main(int argc, char **argv)
{
	if (argc != 2)
		FAIL("bad arguments");
	start();
	put_pattern("late", 0, SIZE);
	barrier();
	if (env_number("SLURM_NODEID") != 0)
		return finish();

	while (access(argv[1], F_OK))
		usleep(100000);
	for (pmix_rank_t rank = 0; rank < job_size; rank++)
		if (!has_pattern(rank, "late", 0, SIZE, info(PMIX_TIMEOUT, &(int){20}, PMIX_INT)))
			FAIL("rank %u's value has the wrong bytes", rank);
	return finish();
}
