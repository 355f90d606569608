/*
 * Rank 2 is busy until the file "go" exists, and the others wait for it: mpi_hang sleep|spin|disk [finalize]
 *
 * They wait in MPI_Recv, or with the second word in MPI_Finalize.
 */
#include <mpi.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static __attribute__((noinline)) void write_output(const char *how)
{
	/* A parent waits for such a child as it would for a disk. */
	int is_child = !strcmp(how, "disk");
	if (is_child && syscall(SYS_clone, CLONE_VFORK | SIGCHLD, 0, 0, 0, 0))
		return;
	while (access("go", F_OK))
		if (!strcmp(how, "spin"))
			for (volatile int i = 0; i < 10000000; i++)
				;
		else
			usleep(100000);
	if (is_child)
		_exit(0);
}

int main(int count, char **words)
{
	int rank, size, token = 0;

	MPI_Init(&count, &words);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	printf("rank %d waits\n", rank);
	fflush(stdout);
	if (rank == 2)
		write_output(words[1]);
	else if (count == 2)
		MPI_Recv(&token, 1, MPI_INT, 2, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	for (int other = 0; rank == 2 && count == 2 && other < size; other++)
		if (other != rank)
			MPI_Send(&token, 1, MPI_INT, other, 0, MPI_COMM_WORLD);
	MPI_Finalize();
	printf("rank %d ok\n", rank);
	return 0;
}
