/* Prints what each rank is told of its own binding and of its local peers'. */
#include "rank.h"

static const char *text_of(pmix_rank_t rank, const char *key)
{
	pmix_proc_t owner = peer(rank);
	pmix_info_t optional = flag(PMIX_OPTIONAL);
	pmix_value_t *value;
	char *text;

	if (PMIx_Get(&owner, key, &optional, 1, &value) != PMIX_SUCCESS)
		return "none";
	if (value->type == PMIX_UINT16 && asprintf(&text, "%u", value->data.uint16) > 0)
		return text;
	if (value->type != PMIX_STRING)
		FAIL("%s has type %d", key, value->type);
	return value->data.string;
}

int main(void)
{
	start();
	printf("rank %u: cpuset %s, package rank %s, locality %s, next %s\n", me.rank,
	       text_of(me.rank, PMIX_CPUSET), text_of(me.rank, PMIX_PACKAGE_RANK),
	       text_of(me.rank, PMIX_LOCALITY_STRING), text_of((me.rank + 1) % job_size, PMIX_LOCALITY_STRING));

	if (!strstr(text_of(PMIX_RANK_WILDCARD, PMIX_HWLOC_XML_V2), "<topology"))
		FAIL("no topology");
	barrier();
	return finish();
}
