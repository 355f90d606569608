/* Learns of this rank's process set as MPICH 5 does, from an event. */
#include "feature.h"

static int has_heard;

static void defined(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t *infos, size_t count,
		    pmix_info_t *results, size_t result_count, pmix_event_notification_cbfunc_fn_t done, void *context)
{
	const pmix_value_t *name = find(infos, count, PMIX_PSET_NAME), *set = find(infos, count, PMIX_PSET_MEMBERS);
	bool has_me = false;

	(void)id, (void)code, (void)source, (void)results, (void)result_count;
	ENSURE(name && set);
	const pmix_proc_t *members = set->data.darray->array;
	for (size_t i = 0; i < set->data.darray->size; i++)
		has_me |= members[i].rank == me.rank && !strcmp(members[i].nspace, me.nspace);
	if (has_me) {
		printf("rank %u is in %s:", me.rank, name->data.string);
		for (size_t i = 0; i < set->data.darray->size; i++)
			printf(" %u", members[i].rank);
		printf(".\n");
		__atomic_store_n(&has_heard, 1, __ATOMIC_SEQ_CST);
	}
	done(PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, context);
}

int main(void)
{
	start();
	ENSURE(PMIx_Register_event_handler(&(pmix_status_t){PMIX_PROCESS_SET_DEFINE}, 1, NULL, 0, defined, NULL, NULL) >= 0);
	for (int tries = 0; !__atomic_load_n(&has_heard, __ATOMIC_SEQ_CST); tries++) {
		if (tries == 1000)
			FAIL("no process set has this rank");
		usleep(10000);
	}
	barrier();
	return finish();
}
