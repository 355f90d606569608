/*
 * together SIGNAL [MS]   All ranks die by that signal as they leave a fence, or that long after it.
 *                        With 0 they exit with that code, and without finalizing.
 */
#include "rank.h"

#include <signal.h>
#include <sys/resource.h>

int main(int argc, char **argv)
{
	if (argc < 2)
		FAIL("bad arguments");
	setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
	start();
	barrier();
	if (argc > 2)
		usleep(1000 * atoi(argv[2]));
	return raise(atoi(argv[1]));
}
