/*
 * modex all            every rank gets every rank's value, which no fence has carried
 * modex rewritten      each node gets half of the values, and the other half when all have been replaced
 * modex announced HOW  rank 0 replaces a value that one node has read, and tells another by a name or an event
 * modex absent WHOSE   ask for a key that nobody put; WHOSE is remote, undefined or wildcard
 * modex departed NODE  the ranks of that node exit, and a second later the rest get their values
 */
#include <semaphore.h>
#include <time.h>

#include "rank.h"

/* SLACK is far beyond any delay of a busy machine, and far below the site's timeout. */
enum { SIZE = 1024, TIMEOUT = 1, SLACK = 10 };

static bool has_value(pmix_rank_t rank, unsigned round)
{
	return has_pattern(rank, "direct", round, SIZE, info(PMIX_TIMEOUT, &(int){20}, PMIX_INT));
}

static void get_all(void)
{
	for (pmix_rank_t rank = 0; rank < job_size; rank++)
		if (!has_value(rank, 0))
			FAIL("rank %u's value has the wrong bytes", rank);
}

/* The nodes start one after another, so that the later ones are sent what the earlier ones have fetched. */
static void get_half(unsigned round)
{
	unsigned node = env_number("SLURM_NODEID");

	usleep(node * 50000);
	for (pmix_rank_t rank = (node + round) % 2; rank < job_size; rank += 2)
		if (rank != me.rank && !has_value(rank, round))
			FAIL("rank %u's value is not that of round %u", rank, round);
}

static void publish(const char *name)
{
	pmix_info_t entry = flag(name);
	CHECK(PMIx_Publish(&entry, 1));
}

static void await_name(const char *name)
{
	pmix_pdata_t wanted = {0};
	pmix_info_t wait = info(PMIX_WAIT, &(int){0}, PMIX_INT);

	strncpy(wanted.key, name, PMIX_MAX_KEYLEN);
	CHECK(PMIx_Lookup(&wanted, 1, &wait, 1));
}

static sem_t notified;

static void on_event(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t *infos, size_t count,
		     pmix_info_t *results, size_t result_count, pmix_event_notification_cbfunc_fn_t done, void *context)
{
	(void)id, (void)code, (void)source, (void)infos, (void)count, (void)results, (void)result_count;
	sem_post(&notified);
	done(PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, context);
}

static void announced(bool by_event)
{
	pmix_status_t code = PMIX_EXTERNAL_ERR_BASE - 1;
	unsigned node = env_number("SLURM_NODEID");

	sem_init(&notified, 0, 0);
	if (PMIx_Register_event_handler(&code, 1, NULL, 0, on_event, NULL, NULL) < 0)
		FAIL("cannot register a handler");
	barrier();
	if (env_number("SLURM_LOCALID"))
		return;
	if (node == 0) {
		await_name("read");
		put_pattern("direct", 1, SIZE);
		if (by_event)
			CHECK(PMIx_Notify_event(code, &me, PMIX_RANGE_NAMESPACE, NULL, 0, NULL, NULL));
		else
			publish("replaced");
	} else if (node == 1) {
		if (!has_value(0, 0))
			FAIL("the first value has the wrong bytes");
		publish("read");
	} else {
		if (by_event)
			sem_wait(&notified);
		else
			await_name("replaced");
		if (!has_value(0, 1))
			FAIL("the value is not the new one");
	}
}

static pmix_rank_t rank_named(const char *whose)
{
	if (!strcmp(whose, "remote"))
		return (me.rank + job_size / 2) % job_size;
	if (!strcmp(whose, "undefined"))
		return PMIX_RANK_UNDEF;
	if (!strcmp(whose, "wildcard"))
		return PMIX_RANK_WILDCARD;
	FAIL("bad arguments");
}

static void absent(const char *whose)
{
	pmix_proc_t owner = peer(rank_named(whose));
	pmix_info_t timeout = info(PMIX_TIMEOUT, &(int){TIMEOUT}, PMIX_INT);
	pmix_value_t *value;
	time_t began = time(NULL);

	pmix_status_t status = PMIx_Get(&owner, "nobody.put.this", &timeout, 1, &value);
	if (status != PMIX_ERR_NOT_FOUND && status != PMIX_ERR_TIMEOUT)
		FAIL("get of an absent key (%s): %s", whose, PMIx_Error_string(status));
	if (time(NULL) - began > TIMEOUT + SLACK)
		FAIL("get of an absent key (%s) outlasted its timeout", whose);

	put_pattern("later", 0, SIZE);
	collect(NULL, 0);
	for (pmix_rank_t rank = 0; rank < job_size; rank++)
		expect_collected(rank, "later", SIZE);
}

int main(int argc, char **argv)
{
	const char *mode = argc > 1 ? argv[1] : "";

	start();
	put_pattern("direct", 0, SIZE);
	barrier();
	if (!strcmp(mode, "all")) {
		get_all();
		barrier();
	} else if (!strcmp(mode, "rewritten")) {
		get_half(0);
		barrier();
		put_pattern("direct", 1, SIZE);
		barrier();
		get_half(1);
		barrier();
	} else if (!strcmp(mode, "announced") && argc == 3) {
		announced(!strcmp(argv[2], "event"));
		barrier();
	} else if (!strcmp(mode, "absent") && argc == 3) {
		absent(argv[2]);
		barrier();
	} else if (!strcmp(mode, "departed") && argc == 3) {
		if (env_number("SLURM_NODEID") != (unsigned)atoi(argv[2])) {
			sleep(1);
			get_all();
		}
	} else {
		FAIL("bad arguments");
	}
	return finish();
}
