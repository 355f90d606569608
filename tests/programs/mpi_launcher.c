/* What an MPI library needs of its launcher: one case for each first argument. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "expect.h"
#include "ucx_close.h"

static int count(MPI_Comm comm)
{
	int one = 1, all = 0;

	MPI_Allreduce(&one, &all, 1, MPI_INT, MPI_SUM, comm);
	return all;
}

static int attribute(int key)
{
	int *value, is_set;

	MPI_Comm_get_attr(MPI_COMM_WORLD, key, &value, &is_set);
	return is_set ? *value : -1;
}

/* The ranks that share memory are those that have the same host. */
static void split(void)
{
	char hosts[size][64], host[64] = "";
	int neighbours = 0;
	MPI_Comm node;

	gethostname(host, sizeof host - 1);
	MPI_Allgather(host, sizeof host, MPI_CHAR, hosts, sizeof host, MPI_CHAR, MPI_COMM_WORLD);
	for (int other = 0; other < size; other++)
		neighbours += !strcmp(hosts[other], host);
	MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
	EXPECT(count(node) == neighbours);
	MPI_Allgather(host, sizeof host, MPI_CHAR, hosts, sizeof host, MPI_CHAR, node);
	for (int other = 0; other < neighbours; other++)
		EXPECT(!strcmp(hosts[other], host));
	MPI_Comm_free(&node);
}

static void publish(void)
{
	char port[MPI_MAX_PORT_NAME] = "";

	MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
	MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
	EXPECT(rank || !MPI_Publish_name("service", MPI_INFO_NULL, "tag#0$port#1$"));
	MPI_Barrier(MPI_COMM_WORLD);
	EXPECT(!MPI_Lookup_name("service", MPI_INFO_NULL, port) && !strcmp(port, "tag#0$port#1$"));
	MPI_Barrier(MPI_COMM_WORLD);
	EXPECT(rank || !MPI_Unpublish_name("service", MPI_INFO_NULL, port));
	MPI_Barrier(MPI_COMM_WORLD);
	EXPECT(MPI_Lookup_name("service", MPI_INFO_NULL, port));
}

/* Two programs, of one and of two processes. Each child checks its number and its last argument. */
static void spawn(char *self)
{
	char *commands[] = {self, self}, *first[] = {"child", "0", "a b", NULL}, *second[] = {"child", "1", "a b", NULL};
	char **arguments[] = {first, second};
	MPI_Comm children;

	MPI_Comm_spawn_multiple(2, commands, arguments, (int[]){1, 2}, (MPI_Info[]){MPI_INFO_NULL, MPI_INFO_NULL}, 0,
				MPI_COMM_WORLD, &children, MPI_ERRCODES_IGNORE);
	EXPECT(count(children) == 3);
	MPI_Comm_disconnect(&children);
}

static void child(char **argv)
{
	MPI_Comm parent;

	MPI_Comm_get_parent(&parent);
	EXPECT(parent != MPI_COMM_NULL && size == 3);
	EXPECT(attribute(MPI_APPNUM) == atoi(argv[2]) && !strcmp(argv[3], "a b"));
	EXPECT(count(parent) > 0);
	MPI_Comm_disconnect(&parent);
}

static void meet(int accepts)
{
	char port[MPI_MAX_PORT_NAME] = "";
	MPI_Comm other;

	if (accepts) {
		if (!rank) {
			MPI_Open_port(MPI_INFO_NULL, port);
			MPI_Publish_name("meeting", MPI_INFO_NULL, port);
		}
		MPI_Comm_accept(port, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &other);
	} else {
		MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
		MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
		while (!rank && MPI_Lookup_name("meeting", MPI_INFO_NULL, port))
			usleep(100000);
		EXPECT(!MPI_Comm_connect(port, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &other));
	}
	EXPECT(count(other) == size);
	MPI_Comm_disconnect(&other);
}

int main(int argc, char **argv)
{
	const char *what = argc > 1 ? argv[1] : "hello";

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	EXPECT(count(MPI_COMM_WORLD) == size);
	if (!strcmp(what, "split"))
		split();
	else if (!strcmp(what, "publish"))
		publish();
	else if (!strcmp(what, "spawn"))
		spawn(argv[0]);
	else if (!strcmp(what, "child"))
		child(argv);
	else if (!strcmp(what, "accept") || !strcmp(what, "connect"))
		meet(!strcmp(what, "accept"));
	else if (!strcmp(what, "abort"))
		rank == size - 1 ? MPI_Abort(MPI_COMM_WORLD, 42) : sleep(600);
	else if (!strcmp(what, "crash"))
		rank == size - 1 ? abort() : (void)sleep(600);
	else if (!strcmp(what, "system"))
		EXPECT(rank || system(argv[2]) >= 0);
	else if (!strcmp(what, "attributes"))
		EXPECT(attribute(MPI_UNIVERSE_SIZE) == atoi(argv[2]) && attribute(MPI_APPNUM) == atoi(argv[3]));
	else
		EXPECT(!strcmp(what, "hello"));
	MPI_Barrier(MPI_COMM_WORLD);
	MPI_Finalize();
	printf("%s %d ok\n", strcmp(what, "child") ? "rank" : "child", rank);
	return 0;
}
