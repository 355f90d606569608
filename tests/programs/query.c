/* query MODE [NUMBER]: queries, logs, and asks for what is not offered. */
#include "feature.h"

static void namespaces(void)
{
	pmix_value_t answer;

	CHECK(ask(PMIX_QUERY_NAMESPACES, NULL, &answer));
	ENSURE(strstr(answer.data.string, me.nspace));
}

static void table(void)
{
	pmix_info_t step = info(PMIX_NSPACE, me.nspace, PMIX_STRING);
	pmix_value_t answer;
	char host[256];

	barrier();
	CHECK(ask(PMIX_QUERY_PROC_TABLE, &step, &answer));
	ENSURE(answer.data.darray->type == PMIX_PROC_INFO && answer.data.darray->size == job_size);
	pmix_proc_info_t *rows = answer.data.darray->array;
	for (pmix_rank_t rank = 0; rank < job_size; rank++)
		ENSURE(rows[rank].proc.rank == rank && rows[rank].pid > 0 && strstr(rows[rank].executable_name, "query"));
	gethostname(host, sizeof host);
	ENSURE(rows[me.rank].pid == getpid() && !strcmp(rows[me.rank].hostname, host));
	barrier();
}

/* For a limit of ten minutes. */
static void time_left(void)
{
	pmix_value_t answer;

	CHECK(ask(PMIX_TIME_REMAINING, NULL, &answer));
	ENSURE(answer.data.uint32 > 400 && answer.data.uint32 <= 600);
}

/* For two applications, of which the first has NUMBER ranks. */
static void process_sets(void)
{
	pmix_info_t second = info(PMIX_PSET_NAME, "slurm://app/1", PMIX_STRING);
	pmix_value_t answer;

	CHECK(ask(PMIX_QUERY_NUM_PSETS, NULL, &answer));
	ENSURE(answer.data.size == 2);
	CHECK(ask(PMIX_QUERY_PSET_NAMES, NULL, &answer));
	ENSURE(!strcmp(answer.data.string, "slurm://app/0,slurm://app/1"));
	CHECK(ask(PMIX_QUERY_PSET_MEMBERSHIP, &second, &answer));
	ENSURE(answer.data.darray->size == job_size - number);
	ENSURE(((pmix_proc_t *)answer.data.darray->array)->rank == number);
}

static void log_lines(void)
{
	pmix_info_t out = info(PMIX_LOG_STDOUT, "logged %s to stdout\n", PMIX_STRING);
	pmix_info_t err = info(PMIX_LOG_STDERR, "logged to stderr\n", PMIX_STRING);

	if (me.rank == job_size - 1) {
		CHECK(PMIx_Log(&out, 1, NULL, 0));
		CHECK(PMIx_Log(&err, 1, NULL, 0));
	}
	barrier();
}

static void not_offered(void)
{
	struct set all = ranks_from(0, 1);
	pmix_info_t nonsense = required_nonsense(), restart = flag(PMIX_JOB_CTRL_RESTART), *results = NULL;
	pmix_info_t nodes = info(PMIX_ALLOC_NUM_NODES, &(uint64_t){1}, PMIX_UINT64);
	pmix_info_t name[] = {info("name", "value", PMIX_STRING), nonsense};
	pmix_pdata_t found = {.key = "name"};
	pmix_value_t answer;
	size_t count = 0;

	EXPECT(PMIX_ERR_NOT_SUPPORTED, PMIx_Job_control(&me, 1, &restart, 1, &results, &count));
	EXPECT(PMIX_ERR_NOT_SUPPORTED, PMIx_Allocation_request(PMIX_ALLOC_EXTEND, &nodes, 1, &results, &count));
	EXPECT(PMIX_ERR_NOT_SUPPORTED, ask(PMIX_QUERY_QUEUE_LIST, NULL, &answer));
	EXPECT(PMIX_ERR_NOT_SUPPORTED, PMIx_Publish(name, 2));
	EXPECT(PMIX_ERR_NOT_SUPPORTED, PMIx_Lookup(&found, 1, &nonsense, 1));
	EXPECT(PMIX_ERR_NOT_SUPPORTED, PMIx_Fence(NULL, 0, &nonsense, 1));
	EXPECT(PMIX_ERR_NOT_SUPPORTED, PMIx_Connect(all.procs, all.count, &nonsense, 1));
	EXPECT(PMIX_ERR_NOT_SUPPORTED, PMIx_Group_construct("g", all.procs, all.count, &nonsense, 1, &results, &count));
	barrier();
}

int main(int argc, char **argv)
{
	static const struct mode modes[] = {
		{"namespaces", namespaces}, {"table", table}, {"time", time_left}, {"sets", process_sets},
		{"log", log_lines}, {"not-offered", not_offered}, {0},
	};
	return run_mode(argc, argv, modes);
}
