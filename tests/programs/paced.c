/*
 * paced FILE   After a first fence, all ranks enter a second one, with data. The last rank does so
 *              only once FILE exists, so a test can meddle in between.
 */
#include "rank.h"

#define BYTES 1024

int main(int argc, char **argv)
{
	if (argc != 2)
		FAIL("bad arguments");
	start();
	barrier();
	printf("rank %u waits under %d at %s\n", me.rank, getppid(), getenv("PMIX_SERVER_URI4"));
	while (me.rank == job_size - 1 && access(argv[1], F_OK))
		usleep(50000);
	put_pattern("paced", 0, BYTES);
	collect(NULL, 0);
	for (pmix_rank_t rank = 0; rank < job_size; rank++)
		expect_collected(rank, "paced", BYTES);
	return finish();
}
