/* nested COMMAND   Rank 0 runs the command between two fences, and prints whether it succeeded. */
#include "rank.h"

int main(int argc, char **argv)
{
	if (argc != 2)
		FAIL("bad arguments");
	start();
	barrier();
	if (me.rank == 0)
		printf("the command %s\n", system(argv[1]) ? "failed" : "succeeded");
	barrier();
	return finish();
}
