/* Fences that bring little or nothing new, and a value that returns to an earlier one. */
#include "rank.h"

enum { LARGE = 100000, SMALL = 10 };

/* A client keeps what it has read, so each check reads from a rank that it has not asked yet. */
static void expect_from(unsigned distance, const char *key, unsigned round, size_t size)
{
	if (!has_pattern((me.rank + distance) % job_size, key, round, size, flag(PMIX_IMMEDIATE)))
		FAIL("%s is not that of round %u", key, round);
}

int main(void)
{
	start();
	put_pattern("large", 0, LARGE);
	put_pattern("changing", 0, SMALL);
	collect(NULL, 0);
	collect(NULL, 0);

	put_pattern("changing", 1, SMALL);
	pmix_proc_t first_and_last[] = {peer(0), peer(job_size - 1)};
	if (me.rank == 0 || me.rank == job_size - 1)
		collect(first_and_last, 2);
	barrier();

	put_pattern("changing", 0, SMALL);
	put_pattern("new", 2, SMALL);
	collect(NULL, 0);
	for (unsigned distance = 1; distance < job_size; distance++) {
		expect_from(distance, "changing", 0, SMALL);
		expect_from(distance, "new", 2, SMALL);
		expect_from(distance, "large", 0, LARGE);
	}
	barrier();
	return finish();
}
