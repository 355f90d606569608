/* Every rank says where it runs and which plugin started it; rank 0 prints the answers. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { LINE = 512 };

int main(int argc, char **argv)
{
	char host[MPI_MAX_PROCESSOR_NAME], line[LINE] = "";
	int rank, size, length;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	MPI_Get_processor_name(host, &length);

	const char *version = getenv("FENCELINE_VERSION");
	snprintf(line, LINE, "rank %d of %d on %s, served by %s %s", rank, size, host,
		 version ? "Fenceline" : "another", version ? version : "plugin");

	char (*lines)[LINE] = calloc(size, LINE);
	if (!lines)
		MPI_Abort(MPI_COMM_WORLD, 1);
	MPI_Gather(line, LINE, MPI_CHAR, lines, LINE, MPI_CHAR, 0, MPI_COMM_WORLD);
	for (int i = 0; rank == 0 && i < size; i++)
		puts(lines[i]);

	free(lines);
	MPI_Finalize();
	return 0;
}
