/*
 * last_words SECONDS [finalize]   All ranks but rank 0 exit with an error. Rank 0 prints the reason that much later.
 */
#include "rank.h"

int main(int argc, char **argv)
{
	if (argc < 2)
		FAIL("bad arguments");
	start();
	barrier();
	if (me.rank > 0)
		return 1;
	sleep(atoi(argv[1]));
	printf("the input is malformed\n");
	sleep(argc > 2 ? 0 : 100);
	return finish();
}
