/* mpi_late_finalize SECONDS   The last rank reaches MPI_Finalize that much later than the others. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	int rank, size;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	if (rank == size - 1)
		sleep(atoi(argv[1]));
	MPI_Finalize();
	printf("rank %d ok\n", rank);
	return 0;
}
