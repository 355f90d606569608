/* Every rank calls MPI_Abort with code 7. */
#include <mpi.h>

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	return MPI_Abort(MPI_COMM_WORLD, 7);
}
