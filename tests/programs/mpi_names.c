/* The two halves of a step meet through a published port. */
#include <mpi.h>
#include <stdio.h>

int main(void)
{
	char port[MPI_MAX_PORT_NAME] = "";
	MPI_Comm half, both;
	int rank, size, one = 1, others = 0;

	MPI_Init(NULL, NULL);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	int serves = rank < size / 2;
	MPI_Comm_split(MPI_COMM_WORLD, serves, rank, &half);
	if (rank == 0) {
		MPI_Open_port(MPI_INFO_NULL, port);
		MPI_Publish_name("service", MPI_INFO_NULL, port);
	}
	MPI_Barrier(MPI_COMM_WORLD);
	if (serves) {
		MPI_Comm_accept(port, MPI_INFO_NULL, 0, half, &both);
	} else {
		MPI_Lookup_name("service", MPI_INFO_NULL, port);
		MPI_Comm_connect(port, MPI_INFO_NULL, 0, half, &both);
	}
	MPI_Allreduce(&one, &others, 1, MPI_INT, MPI_SUM, both);
	MPI_Comm_disconnect(&both);
	if (rank == 0) {
		MPI_Unpublish_name("service", MPI_INFO_NULL, port);
		MPI_Close_port(port);
	}
	MPI_Finalize();
	if (others != (serves ? size - size / 2 : size / 2))
		return fprintf(stderr, "rank %d counted %d in the other half\n", rank, others), 1;
	printf("rank %d ok\n", rank);
	return 0;
}
