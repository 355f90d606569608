/*
 * fence data SIZE...     exchange a value of each size among all ranks
 * fence overwrite COUNT  that many fences, each with a new value for one key
 * fence late             the last rank comes a second late to a fence without data
 * fence sets LIST...     a fence over each list of ranks, such as 0,2,5
 * fence spellings        even nodes name the job by wildcard, odd ones rank by rank
 * fence neighbours       non-blocking fences with the right and then the left neighbour
 */
#include <fcntl.h>
#include <semaphore.h>

#include "rank.h"

enum { KIB = 1024 };

static void data(const char *size_text)
{
	size_t size = strtoul(size_text, NULL, 10);
	char key[64];

	snprintf(key, sizeof key, "bytes.%zu", size);
	put_pattern(key, 0, size);
	collect(NULL, 0);
	for (pmix_rank_t rank = 0; rank < job_size; rank++)
		expect_collected(rank, key, size);
}

/*
 * Each round also has a small key of its own, which shows that the fence returned no earlier
 * round's data. A client of libpmix 5 keeps all of a peer's values until it misses one, so asking
 * for that key is also what lets it see the overwritten one.
 */
static void overwrite(unsigned rounds)
{
	char stamp[32] = "";

	for (unsigned round = 0; round < rounds; round++) {
		snprintf(stamp, sizeof stamp, "round.%u", round);
		put_pattern(stamp, 0, 1);
		put_pattern("latest", round, KIB);
		collect(NULL, 0);
		expect_collected((me.rank + round) % job_size, stamp, 1);
	}
	for (pmix_rank_t rank = 0; rank < job_size; rank++) {
		expect_collected(rank, stamp, 1);
		if (!has_pattern(rank, "latest", rounds - 1, KIB, flag(PMIX_IMMEDIATE)))
			FAIL("rank %u's value is not its last", rank);
	}
}

/* The evidence is a file, so it depends neither on clocks nor on the plugin. */
static void late(void)
{
	char arrived[64];

	snprintf(arrived, sizeof arrived, "arrived.%u", env_number("SLURM_JOB_ID"));
	if (me.rank == job_size - 1) {
		sleep(1);
		close(creat(arrived, 0644));
	}
	barrier();
	if (access(arrived, F_OK))
		FAIL("left the fence before the last rank entered it");
}

static void set(char *list)
{
	pmix_proc_t members[job_size];
	size_t count = 0;
	bool member = false;
	char key[64];

	snprintf(key, sizeof key, "set.%s", list);
	for (char *word; (word = strsep(&list, ",")) && count < job_size; count++) {
		members[count] = peer(atoi(word));
		member |= members[count].rank == me.rank;
	}
	if (!member)
		return;
	put_pattern(key, 0, KIB);
	collect(members, count);
	for (size_t i = 0; i < count; i++)
		expect_collected(members[i].rank, key, KIB);
}

/* By node, because within one libpmix keeps the two spellings apart. */
static void spellings(void)
{
	pmix_proc_t listed[job_size], wildcard = peer(PMIX_RANK_WILDCARD);

	for (pmix_rank_t rank = 0; rank < job_size; rank++)
		listed[rank] = peer(rank);
	put_pattern("spelt", 0, KIB);
	if (env_number("SLURM_NODEID") % 2)
		collect(listed, job_size);
	else
		collect(&wildcard, 1);
	for (pmix_rank_t rank = 0; rank < job_size; rank++)
		expect_collected(rank, "spelt", KIB);
}

static void completed(pmix_status_t status, void *done)
{
	CHECK(status);
	sem_post(done);
}

static void neighbours(void)
{
	pmix_rank_t right = (me.rank + 1) % job_size, left = (me.rank + job_size - 1) % job_size;
	pmix_proc_t pairs[2][2] = {{me, peer(right)}, {me, peer(left)}};
	pmix_info_t with_data = flag(PMIX_COLLECT_DATA);
	static sem_t done;

	sem_init(&done, 0, 0);
	put_pattern("near", 0, KIB);
	for (int i = 0; i < 2; i++)
		CHECK(PMIx_Fence_nb(pairs[i], 2, &with_data, 1, completed, &done));
	for (int i = 0; i < 2; i++)
		while (sem_wait(&done))
			continue;
	expect_collected(right, "near", KIB);
	expect_collected(left, "near", KIB);
}

int main(int argc, char **argv)
{
	const char *mode = argc > 1 ? argv[1] : "";

	start();
	if (!strcmp(mode, "data") && argc > 2)
		for (int i = 2; i < argc; i++)
			data(argv[i]);
	else if (!strcmp(mode, "overwrite") && argc == 3)
		overwrite(atoi(argv[2]));
	else if (!strcmp(mode, "late"))
		late();
	else if (!strcmp(mode, "sets") && argc > 2)
		for (int i = 2; i < argc; i++)
			set(argv[i]);
	else if (!strcmp(mode, "spellings"))
		spellings();
	else if (!strcmp(mode, "neighbours"))
		neighbours();
	else
		FAIL("bad arguments");
	barrier();
	return finish();
}
