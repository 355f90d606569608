/* Prints how many ranks share each rank's socket and NUMA domain. */
#include <mpi.h>
#include <stdio.h>

static int sharing(int level)
{
	MPI_Comm part;
	int size = 0;

	MPI_Comm_split_type(MPI_COMM_WORLD, level, 0, MPI_INFO_NULL, &part);
	if (part != MPI_COMM_NULL)
		MPI_Comm_size(part, &size);
	return size;
}

int main(int argc, char **argv)
{
	int rank;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	int socket = sharing(OMPI_COMM_TYPE_SOCKET), numa = sharing(OMPI_COMM_TYPE_NUMA);
	printf("rank %d: socket %d, numa %d\n", rank, socket, numa);
	return MPI_Finalize();
}
