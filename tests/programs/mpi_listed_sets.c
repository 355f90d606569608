/* Makes a communicator of each listed process set that has this rank, and tries a set that does not exist. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(void)
{
	MPI_Session session;
	MPI_Group group;
	int sets, rank = atoi(getenv("SLURM_PROCID"));

	MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_RETURN, &session);
	MPI_Session_get_num_psets(session, MPI_INFO_NULL, &sets);
	for (int set = 0; set < sets; set++) {
		char name[MPI_MAX_PSET_NAME_LEN];
		int place, size, one = 1;
		MPI_Comm comm;

		MPI_Session_get_nth_pset(session, MPI_INFO_NULL, set, &(int){sizeof name}, name);
		if (MPI_Group_from_session_pset(session, name, &group) != MPI_SUCCESS) {
			fprintf(stderr, "%s makes no group\n", name);
			return 1;
		}
		MPI_Group_rank(group, &place);
		if (place != MPI_UNDEFINED) {
			MPI_Comm_create_from_group(group, name, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
			MPI_Allreduce(&one, &size, 1, MPI_INT, MPI_SUM, comm);
			printf("rank %d: %s has %d\n", rank, name, size);
			MPI_Comm_free(&comm);
		}
		MPI_Group_free(&group);
	}
	if (MPI_Group_from_session_pset(session, "no://such/set", &group) == MPI_SUCCESS) {
		fprintf(stderr, "a set that does not exist makes a group\n");
		return 1;
	}
	MPI_Session_finalize(&session);
	printf("rank %d ok\n", rank);
	return 0;
}
