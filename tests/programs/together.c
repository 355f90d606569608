/* together SIGNAL   All ranks die by that signal as they leave a fence. */
#include "rank.h"

#include <signal.h>
#include <sys/resource.h>

int main(int argc, char **argv)
{
	if (argc != 2)
		FAIL("bad arguments");
	setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
	start();
	barrier();
	return raise(atoi(argv[1]));
}
