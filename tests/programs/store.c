/*
 * Exchanges a value of SIZE bytes with the next rank, and prints what this rank maps from /dev/shm: the step's
 * "description", the "topology", both, or "nothing".
 *
 * store SIZE        once
 * store SIZE again  then finalizes, connects a second time, and exchanges another
 */
#include "rank.h"

static bool maps(const char *word)
{
	FILE *file = fopen("/proc/self/maps", "r");
	char line[1024];
	bool found = false;

	while (fgets(line, sizeof line, file))
		found |= strstr(line, "/dev/shm/pmix.") && strstr(line, word);
	fclose(file);
	return found;
}

static void exchange(const char *key, size_t size)
{
	put_pattern(key, 0, size);
	collect(NULL, 0);
	expect_collected((me.rank + 1) % job_size, key, size);
	expect_collected((me.rank + job_size / 2) % job_size, key, size);
	barrier();
}

int main(int argc, char **argv)
{
	pmix_topology_t topology = {0};

	start();
	exchange("first", atoi(argv[1]));
	CHECK(PMIx_Load_topology(&topology));
	bool description = maps("ds21") || maps("shmem2"), hardware = maps("/topology");
	printf("maps %s\n", description ? hardware ? "both" : "description" : hardware ? "topology" : "nothing");
	if (argc > 2) {
		CHECK(PMIx_Finalize(NULL, 0));
		/* libpmix counts a finalized client's disconnect against a fence that is pending. */
		sleep(2);
		start();
		exchange("second", atoi(argv[1]));
	}
	return finish();
}
