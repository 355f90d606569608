/*
 * growth WORK COUNT BEFORE AFTER   Does some work COUNT times. Each rank says "ready" and waits for the lock
 *                                  of the file BEFORE, and says "done" and waits for that of AFTER.
 *
 * lookups     the last rank has that many lookups waiting, and rank 0 publishes their names one by one
 * unpublish   the last rank publishes that many names, and unpublishes them one by one
 * groups      all ranks construct that many groups, and then destruct them
 * members     all ranks but one make that many fences over a list of themselves
 */
#include <fcntl.h>
#include <semaphore.h>
#include <sys/file.h>

#include "rank.h"

static sem_t found;

static void pause_at(const char *word, const char *lock)
{
	barrier();
	puts(word);
	if (flock(open(lock, O_RDONLY), LOCK_SH))
		FAIL("cannot lock %s: %m", lock);
}

static char *name(unsigned number)
{
	static pmix_key_t text;

	snprintf(text, sizeof text, "name%u", number);
	return text;
}

static void publish(unsigned count)
{
	for (unsigned i = 0; i < count; i++) {
		pmix_info_t entry = info(name(i), &i, PMIX_UINT32);
		CHECK(PMIx_Publish(&entry, 1));
	}
}

static void note_found(pmix_status_t status, pmix_pdata_t data[], size_t count, void *context)
{
	(void)data, (void)count, (void)context;
	CHECK(status);
	sem_post(&found);
}

static void lookups(unsigned count)
{
	pmix_info_t wait = info(PMIX_WAIT, &(int){0}, PMIX_INT);
	unsigned mine = me.rank == job_size - 1 ? count : 0;

	sem_init(&found, 0, 0);
	for (unsigned i = 0; i < mine; i++)
		CHECK(PMIx_Lookup_nb((char *[]){name(i), NULL}, &wait, 1, note_found, NULL));
	barrier();
	publish(me.rank ? 0 : count);
	while (mine--)
		sem_wait(&found);
}

static void unpublish(unsigned count)
{
	if (me.rank != job_size - 1)
		return;
	publish(count);
	for (unsigned i = 0; i < count; i++)
		CHECK(PMIx_Unpublish((char *[]){name(i), NULL}, NULL, 0));
}

static pmix_proc_t *listed(void)
{
	pmix_proc_t *procs = calloc(job_size, sizeof *procs);

	for (pmix_rank_t rank = 0; rank < job_size; rank++)
		procs[rank] = peer(rank);
	return procs;
}

static void groups(unsigned count)
{
	pmix_info_t with_id = flag(PMIX_GROUP_ASSIGN_CONTEXT_ID), *results;
	pmix_proc_t *procs = listed();
	size_t result_count;

	for (unsigned i = 0; i < count; i++)
		CHECK(PMIx_Group_construct(name(i), procs, job_size, &with_id, 1, &results, &result_count));
	for (unsigned i = 0; i < count; i++)
		CHECK(PMIx_Group_destruct(name(i), NULL, 0));
}

static void members(unsigned count)
{
	pmix_proc_t *procs = listed();

	for (unsigned i = 0; me.rank && i < count; i++)
		CHECK(PMIx_Fence(procs + 1, job_size - 1, NULL, 0));
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(unsigned);
	} works[] = {{"lookups", lookups}, {"unpublish", unpublish}, {"groups", groups}, {"members", members}};

	for (size_t i = 0; argc == 5 && i < sizeof works / sizeof *works; i++) {
		if (strcmp(argv[1], works[i].name))
			continue;
		start();
		pause_at("ready", argv[3]);
		works[i].run(atoi(argv[2]));
		pause_at("done", argv[4]);
		return finish();
	}
	FAIL("bad arguments");
}
