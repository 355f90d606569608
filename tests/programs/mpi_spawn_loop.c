/* Spawns one child after another, and prints what its slurmstepd holds after each. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static long stepd_status(const char *format)
{
	char text[256];
	long value = -1;

	snprintf(text, sizeof(text), "/proc/%d/status", getppid());
	FILE *status = fopen(text, "r");
	while (fgets(text, sizeof(text), status))
		sscanf(text, format, &value);
	fclose(status);
	return value;
}

int main(int argc, char **argv)
{
	MPI_Comm other;
	int number;

	MPI_Init(&argc, &argv);
	MPI_Comm_get_parent(&other);
	if (other != MPI_COMM_NULL) {
		MPI_Recv(&number, 1, MPI_INT, 0, 0, other, MPI_STATUS_IGNORE);
		number++;
		MPI_Send(&number, 1, MPI_INT, 0, 0, other);
		MPI_Comm_disconnect(&other);
		return MPI_Finalize();
	}
	for (number = 0; number < atoi(argv[1]);) {
		MPI_Comm_spawn(argv[0], MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other, MPI_ERRCODES_IGNORE);
		MPI_Send(&number, 1, MPI_INT, 0, 0, other);
		MPI_Recv(&number, 1, MPI_INT, 0, 0, other, MPI_STATUS_IGNORE);
		MPI_Comm_disconnect(&other);
		printf("child %d kB %ld descriptors %ld\n", number, stepd_status("RssAnon: %ld"), stepd_status("FDSize: %ld"));
		fflush(stdout);
	}
	MPI_Finalize();
	puts("rank 0 ok");
	return 0;
}
