/*
 * mpi_ulfm VICTIM [with-node]: that rank is killed, or waits for the test to kill its node. The others
 * see it fail, shrink, and sum.
 */
#include <mpi.h>

#include <mpi-ext.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	MPI_Comm rest;
	int rank, size, class, one = 1, sum = 0, victim = argc > 1 ? atoi(argv[1]) : 0;

	MPI_Init(NULL, NULL);
	MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	MPI_Barrier(MPI_COMM_WORLD);
	if (rank == victim) {
		usleep(300000);
		if (argc > 2) {
			printf("the victim runs under %d as %d\n", getppid(), getpid());
			fflush(stdout);
			pause();
		}
		raise(SIGKILL);
	}
	MPI_Error_class(MPI_Recv(&sum, 1, MPI_INT, victim, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE), &class);
	if (class != MPIX_ERR_PROC_FAILED)
		return fprintf(stderr, "rank %d: the receive gave error class %d\n", rank, class), 1;
	if (MPIX_Comm_shrink(MPI_COMM_WORLD, &rest) || MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, rest) ||
	    sum != size - 1)
		return fprintf(stderr, "rank %d: the survivors' sum is %d\n", rank, sum), 1;
	MPI_Finalize();
	printf("rank %d ok\n", rank);
	return 0;
}
