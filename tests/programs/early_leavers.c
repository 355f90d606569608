/* early_leavers FILE: all ranks commit twice. Those of the first node wait for FILE, and get the others' values. */
#include "rank.h"

enum { SIZE = 1024 };

int main(int argc, char **argv)
{
	if (argc != 2)
		FAIL("bad arguments");
	start();
	put_pattern("first", 0, SIZE);
	barrier();
	put_pattern("second", 0, SIZE);
	barrier();
	if (env_number("SLURM_NODEID") != 0)
		return finish();

	while (access(argv[1], F_OK))
		usleep(50000);
	pmix_info_t timeout = info(PMIX_TIMEOUT, &(int){20}, PMIX_INT);
	for (pmix_rank_t rank = 0; rank < job_size; rank++)
		if (!has_pattern(rank, "first", 0, SIZE, timeout) || !has_pattern(rank, "second", 0, SIZE, timeout))
			FAIL("rank %u's values have the wrong bytes", rank);
	return finish();
}
