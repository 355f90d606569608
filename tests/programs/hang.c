/*
 * Hangs in a fence, after one that all pass: hang MODE [RANK...]
 *
 *   late      the listed ranks never come
 *   exited    they finalize and exit
 *   crossed   each rank waits for the next, in a fence of the two
 *   cycle     ranks 0 and 3 wait for each other, and 1 and 4 with them
 *   idle      no rank waits, but the listed ones' last message to their server gets no answer
 *   epoll     each rank waits in epoll_wait for six seconds, which must not be interrupted
 */
#include "rank.h"

#include <sys/epoll.h>

static void fence_of(pmix_rank_t first, pmix_rank_t second, pmix_rank_t third)
{
	pmix_proc_t members[] = {peer(first), peer(second), peer(third)};
	CHECK(PMIx_Fence(members, second == third ? 2 : 3, NULL, 0));
}

static __attribute__((noinline, noreturn)) void do_something_else(void)
{
	for (;;)
		sleep(1000);
}

int main(int count, char **words)
{
	const char *mode = words[1];
	bool is_listed = false;

	start();
	barrier();
	for (int i = 2; i < count; i++)
		is_listed |= atoi(words[i]) == (int)me.rank;
	printf("rank %u waits\n", me.rank);
	if (!strcmp(mode, "idle")) {
		pmix_info_t beat = flag(PMIX_SEND_HEARTBEAT);
		if (is_listed)
			PMIx_Process_monitor_nb(&beat, PMIX_SUCCESS, NULL, 0, NULL, NULL);
		sleep(6);
	} else if (!strcmp(mode, "epoll")) {
		/* An array of variable length needs a frame pointer, for which the sampler must stop the rank. */
		struct epoll_event events[job_size];
		if (epoll_wait(epoll_create1(0), events, 1, 6000))
			FAIL("epoll_wait: %m");
	} else if (!strcmp(mode, "crossed")) {
		pmix_rank_t next = (me.rank + 1) % job_size;
		fence_of(me.rank, next, next);
	} else if (!strcmp(mode, "cycle")) {
		if (me.rank == 0 || me.rank == 4)
			fence_of(0, 3, 4);
		if (me.rank == 1 || me.rank == 3)
			fence_of(0, 1, 3);
		do_something_else();
	} else if (!is_listed) {
		sleep(1);
		barrier();
	} else if (!strcmp(mode, "late")) {
		do_something_else();
	}
	return finish();
}
