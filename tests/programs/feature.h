/* What the programs for groups, names, events and queries share. */
#pragma once

#include "rank.h"
#include <pthread.h>
#include <signal.h>

#define EXPECT(wanted, call) \
	do { \
		pmix_status_t status_ = (call); \
		if (status_ != (wanted)) \
			FAIL("%s: %s, not %s", #call, PMIx_Error_string(status_), #wanted); \
	} while (0)

#define ENSURE(condition) \
	do { \
		if (!(condition)) \
			FAIL("line %d: not true: %s", __LINE__, #condition); \
	} while (0)

enum { MOST_RANKS = 64 };

struct set {
	pmix_proc_t procs[MOST_RANKS];
	size_t count;
	bool has_me;
};

/* Every step-th rank from first on, but for one. */
static inline struct set ranks(pmix_rank_t first, unsigned step, pmix_rank_t except)
{
	struct set set = {0};
	ENSURE(job_size <= MOST_RANKS);
	for (pmix_rank_t rank = first; rank < job_size; rank += step) {
		if (rank == except)
			continue;
		set.procs[set.count++] = peer(rank);
		set.has_me |= rank == me.rank;
	}
	return set;
}

static inline struct set ranks_from(pmix_rank_t first, unsigned step)
{
	return ranks(first, step, PMIX_RANK_INVALID);
}

static inline pmix_info_t required_nonsense(void)
{
	pmix_info_t directive = flag("pmix.test.nonsense");
	directive.flags |= PMIX_INFO_REQD;
	return directive;
}

static inline const pmix_value_t *find(const pmix_info_t *infos, size_t count, const char *key)
{
	for (size_t i = 0; i < count; i++)
		if (!strcmp(infos[i].key, key))
			return &infos[i].value;
	return NULL;
}

static inline pmix_status_t construct(const char *name, const struct set *set, size_t *id)
{
	pmix_info_t with_id = flag(PMIX_GROUP_ASSIGN_CONTEXT_ID), *results = NULL;
	size_t count = 0;

	pmix_status_t status = PMIx_Group_construct(name, set->procs, set->count, &with_id, 1, &results, &count);
	if (status == PMIX_SUCCESS && id) {
		const pmix_value_t *value = find(results, count, PMIX_GROUP_CONTEXT_ID);
		if (!value)
			FAIL("%s has no context id", name);
		*id = value->data.size;
	}
	if (results)
		PMIX_INFO_FREE(results, count);
	return status;
}

/* The answer lives as long as the program. */
static inline pmix_status_t ask(const char *key, pmix_info_t *qualifier, pmix_value_t *answer)
{
	pmix_info_t qualifiers[2] = {flag(PMIX_QUERY_REFRESH_CACHE)}, *results = NULL;
	pmix_query_t query = {(char *[]){(char *)key, NULL}, qualifiers, qualifier ? 2 : 1};
	size_t count = 0;

	if (qualifier)
		qualifiers[1] = *qualifier;
	pmix_status_t status = PMIx_Query_info(&query, 1, &results, &count);
	if (status != PMIX_SUCCESS)
		return status;
	const pmix_value_t *value = find(results, count, key);
	if (!value)
		FAIL("the answer to %s lacks that key", key);
	*answer = *value;
	return status;
}

/* Returns once the rank's process is gone, as the process table has it. */
static inline void await_exit(pmix_rank_t rank)
{
	pmix_info_t step = info(PMIX_NSPACE, me.nspace, PMIX_STRING);
	for (pmix_value_t table;; usleep(100000)) {
		CHECK(ask(PMIX_QUERY_PROC_TABLE, &step, &table));
		if (((pmix_proc_info_t *)table.data.darray->array)[rank].state > PMIX_PROC_STATE_UNTERMINATED)
			return;
	}
}

struct mode {
	const char *name;
	void (*run)(void);
};

/* The program's second argument. */
static unsigned number;

/* Runs the mode that the first argument names. The list ends with an empty entry. */
static inline int run_mode(int argc, char **argv, const struct mode *modes)
{
	start();
	number = argc > 2 ? strtoul(argv[2], NULL, 10) : 0;
	for (; argc > 1 && modes->name; modes++) {
		if (!strcmp(argv[1], modes->name)) {
			modes->run();
			return finish();
		}
	}
	FAIL("the first argument names no mode");
}
