/*
 * paced FILE   After a first fence, all ranks enter a second one, with data. The last rank, or the
 *              last $LATECOMERS, do so only once FILE exists, so a test can meddle in between.
 *              With $LISTED, that fence lists its members.
 */
#include "rank.h"

#define BYTES 1024

int main(int argc, char **argv)
{
	if (argc != 2)
		FAIL("bad arguments");
	start();
	barrier();
	put_pattern("paced", 0, BYTES);
	printf("rank %u waits under %d at %s\n", me.rank, getppid(), getenv("PMIX_SERVER_URI4"));
	unsigned latecomers = getenv("LATECOMERS") ? env_number("LATECOMERS") : 1;
	while (me.rank >= job_size - latecomers && access(argv[1], F_OK))
		usleep(50000);
	pmix_proc_t listed[job_size];
	for (pmix_rank_t rank = 0; rank < job_size; rank++)
		listed[rank] = peer(rank);
	getenv("LISTED") ? collect(listed, job_size) : collect(NULL, 0);
	for (pmix_rank_t rank = 0; rank < job_size; rank++)
		expect_collected(rank, "paced", BYTES);
	return finish();
}
