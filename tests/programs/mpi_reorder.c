/* Lets MPI reorder the ranks of a ring, for which Open MPI reads every rank's node id. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv)
{
	int rank, size, sum;
	MPI_Comm ring;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	int next = (rank + 1) % size, one = 1;
	MPI_Dist_graph_create(MPI_COMM_WORLD, 1, &rank, &one, &next, &one, MPI_INFO_NULL, 1, &ring);
	MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, ring);
	MPI_Comm_free(&ring);
	MPI_Finalize();
	printf("rank %d %s\n", rank, sum == size ? "ok" : "has the wrong sum");
	return 0;
}
