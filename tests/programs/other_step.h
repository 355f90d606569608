/* Checks what a rank is told of another step. */
#pragma once

#include "feature.h"

static inline void expect_size_of(const char *namespace, unsigned size)
{
	pmix_proc_t step = {.rank = PMIX_RANK_WILDCARD};
	pmix_value_t *value;

	PMIX_LOAD_NSPACE(step.nspace, namespace);
	CHECK(PMIx_Get(&step, PMIX_JOB_SIZE, NULL, 0, &value));
	if (value->data.uint32 != size)
		FAIL("%s has %u ranks, not %u", namespace, value->data.uint32, size);
}

static inline void expect_unknown(const char *namespace)
{
	pmix_proc_t step = {.rank = PMIX_RANK_WILDCARD}, *peers;
	pmix_value_t *value;
	size_t count;
	char *nodes;

	PMIX_LOAD_NSPACE(step.nspace, namespace);
	ENSURE(PMIx_Resolve_peers("n3", namespace, &peers, &count) != PMIX_SUCCESS || !count);
	ENSURE(PMIx_Resolve_nodes(namespace, &nodes) != PMIX_SUCCESS || !nodes);
	ENSURE(PMIx_Get(&step, PMIX_JOB_SIZE, NULL, 0, &value) != PMIX_SUCCESS);
}

/* Prints "WHO of RANK: NODE=RANKS ...". The ranks are ? where libpmix cannot be given them. */
static inline void print_placement(const char *who, const char *namespace)
{
	char *nodes;

	CHECK(PMIx_Resolve_nodes(namespace, &nodes));
	ENSURE(nodes);
	printf("%s of %u:", who, me.rank);
	for (char *node; (node = strsep(&nodes, ","));) {
		pmix_proc_t *peers;
		size_t count;

		printf(" %s=", node);
		if (PMIx_Resolve_peers(node, namespace, &peers, &count) != PMIX_SUCCESS) {
			printf("?");
			continue;
		}
		for (size_t i = 0; i < count; i++) {
			ENSURE(!strcmp(peers[i].nspace, namespace));
			printf("%s%u", i ? "," : "", peers[i].rank);
		}
	}
	printf(".\n");
}
