/*
 * over_memory early|connected   Rank 1 takes memory until it is killed, before PMIx_Init or after a first fence.
 *                               The other ranks wait for it in a fence. Run it only under a memory limit.
 */
#include "rank.h"

#define MEBIBYTE (1 << 20)
#define MOST_MEBIBYTES 1024

static void take_memory(void)
{
	if (env_number("SLURM_PROCID") != 1)
		return;
	for (int taken = 0; taken < MOST_MEBIBYTES; taken++) {
		volatile char *block = malloc(MEBIBYTE);
		for (int at = 0; at < MEBIBYTE; at += 4096)
			block[at] = 1;
	}
	FAIL("no memory limit stopped this rank");
}

int main(int argc, char **argv)
{
	if (argc != 2)
		FAIL("bad arguments");
	if (!strcmp(argv[1], "early"))
		take_memory();
	start();
	barrier();
	take_memory();
	barrier();
	return finish();
}
