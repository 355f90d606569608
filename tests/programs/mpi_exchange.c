/* Every rank sends to every other. With an argument, the last rank then aborts with that code. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
	int rank, size;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);

	int sent[size], received[size];
	for (int to = 0; to < size; to++)
		sent[to] = rank * size + to;
	MPI_Alltoall(sent, 1, MPI_INT, received, 1, MPI_INT, MPI_COMM_WORLD);
	for (int from = 0; from < size; from++) {
		if (received[from] != from * size + rank) {
			fprintf(stderr, "rank %d: wrong value from rank %d\n", rank, from);
			MPI_Abort(MPI_COMM_WORLD, 1);
		}
	}
	if (argc > 1 && rank == size - 1)
		MPI_Abort(MPI_COMM_WORLD, atoi(argv[1]));

	MPI_Finalize();
	printf("rank %d ok\n", rank);
	return 0;
}
