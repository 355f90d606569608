/* mpi_sessions [SET SIZE]: sums over mpi://WORLD, over each half of it, and over the given process set. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static void expect_size(MPI_Group group, const char *tag, int expected)
{
	MPI_Comm comm;
	int one = 1, sum = 0;

	MPI_Comm_create_from_group(group, tag, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
	MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, comm);
	if (sum != expected) {
		fprintf(stderr, "the sum over %s is %d, not %d\n", tag, sum, expected);
		exit(1);
	}
	MPI_Comm_free(&comm);
}

int main(int argc, char **argv)
{
	MPI_Session session;
	MPI_Group world, half, application;
	int rank, size;

	MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
	MPI_Group_from_session_pset(session, "mpi://WORLD", &world);
	MPI_Group_rank(world, &rank);
	MPI_Group_size(world, &size);
	expect_size(world, "world", size);
	MPI_Group_range_incl(world, 1, (int[][3]){{rank % 2, size - 1, 2}}, &half);
	expect_size(half, rank % 2 ? "odd" : "even", (size + 1 - rank % 2) / 2);
	if (argc == 3) {
		MPI_Group_from_session_pset(session, argv[1], &application);
		expect_size(application, argv[1], atoi(argv[2]));
		MPI_Group_free(&application);
	}
	MPI_Group_free(&half);
	MPI_Group_free(&world);
	MPI_Session_finalize(&session);
	printf("rank %d ok\n", rank);
	return 0;
}
