/* visitor [FILE]: says whether it could join a step, and with FILE whether it could spawn "touch FILE". */
#include "rank.h"

int main(int argc, char **argv)
{
	setvbuf(stdout, NULL, _IOLBF, 0);
	if (PMIx_Init(&me, NULL, 0) != PMIX_SUCCESS) {
		puts("could not join");
		return 0;
	}
	puts("joined");
	if (argc > 1) {
		pmix_app_t app = {.cmd = "touch", .argv = (char *[]){"touch", argv[1], NULL}, .maxprocs = 1};
		pmix_nspace_t child;

		puts(PMIx_Spawn(NULL, 0, &app, 1, child) == PMIX_SUCCESS ? "spawned" : "could not spawn");
	}
	return finish();
}
