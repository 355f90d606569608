/*
 * A fence over TCP with the least total work: each node sends once and receives once, on libpmix's own
 * thread, with one buffer. It has no timeout and no check, and node 0 does not scale.
 *
 * Node 0 blocks until all have come. The others wait in libpmix's loop, as any host must: a rank may
 * need an answer from its server before another can enter the fence.
 */
#include <event2/event.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/uio.h>

#define STAR_PORT "7077"

/* Node 0 has one for each other node, and those have one. */
static int *star_links;
static pmix_modex_cbfunc_t star_answer;
static void *star_context;
static char *star_buffer;
static size_t star_capacity;

/* Without a name, it gives the server's own loop. libpmix exports it, but in no public header. */
struct event_base *pmix_progress_thread_init(const char *name);

static int star_tuned(int link)
{
	if (link < 0 || setsockopt(link, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)))
		FAIL("cannot make a link: %m");
	return link;
}

static void star_open(void)
{
	struct addrinfo *hub, wanted = {.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
	int own = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);

	if (getaddrinfo("n0", STAR_PORT, &wanted, &hub))
		FAIL("cannot look up n0");
	star_links = calloc(job_size, sizeof *star_links);
	if (me.rank) {
		while (connect(own, hub->ai_addr, hub->ai_addrlen))
			usleep(50000);
		star_links[0] = star_tuned(own);
		return;
	}
	setsockopt(own, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
	if (bind(own, hub->ai_addr, hub->ai_addrlen) || listen(own, job_size))
		FAIL("cannot listen: %m");
	for (unsigned node = 1; node < job_size; node++)
		star_links[node] = star_tuned(accept4(own, NULL, NULL, SOCK_CLOEXEC));
}

static void star_send(int link, char *bytes, size_t size)
{
	struct iovec pieces[] = {{&size, sizeof size}, {bytes, size}};

	if (sendmsg(link, &(struct msghdr){.msg_iov = pieces, .msg_iovlen = 2}, 0) != (ssize_t)(sizeof size + size))
		FAIL("cannot send: %m");
}

static char *star_room(pmix_byte_object_t *all, size_t size)
{
	all->size += size;
	if (all->size > star_capacity && !(star_buffer = realloc(star_buffer, star_capacity = 2 * all->size)))
		FAIL("out of memory");
	all->bytes = all->size ? star_buffer : NULL;
	return star_buffer + all->size - size;
}

/* The two ends send in turns, so a read cannot reach into the next message. */
static void star_receive(int link, pmix_byte_object_t *all)
{
	size_t size;
	struct iovec pieces[] = {{&size, sizeof size}, {star_buffer + all->size, star_capacity - all->size}};
	ssize_t got = readv(link, pieces, 2) - (ssize_t)sizeof size;

	if (got < 0)
		FAIL("cannot receive: %m");
	char *rest = star_room(all, size) + got;
	if ((size -= got) && recv(link, rest, size, MSG_WAITALL) != (ssize_t)size)
		FAIL("cannot receive: %m");
}

static void star_result_came(int link, short reasons, void *event)
{
	pmix_byte_object_t all = {0};

	if (!star_answer) {
		/* Node 0 has finished. */
		event_del(event);
		return;
	}
	star_receive(link, &all);
	star_answer(PMIX_SUCCESS, all.bytes, all.size, star_context, NULL, NULL);
	star_answer = NULL;
}

static void star_watch(void)
{
	if (me.rank && event_add(event_new(pmix_progress_thread_init(NULL), star_links[0], EV_READ | EV_PERSIST,
					   star_result_came, event_self_cbarg()), NULL))
		FAIL("cannot watch the link");
}

static void star_enter(pmix_byte_object_t own, pmix_modex_cbfunc_t answer, void *context)
{
	pmix_byte_object_t all = {0};

	if (me.rank) {
		star_answer = answer;
		star_context = context;
		star_send(star_links[0], own.bytes, own.size);
		return;
	}
	if (own.size)
		memcpy(star_room(&all, own.size), own.bytes, own.size);
	for (unsigned node = 1; node < job_size; node++)
		star_receive(star_links[node], &all);
	for (unsigned node = 1; node < job_size; node++)
		star_send(star_links[node], all.bytes, all.size);
	answer(PMIX_SUCCESS, all.bytes, all.size, context, NULL, NULL);
}
