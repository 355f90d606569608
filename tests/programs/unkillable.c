/*
 * unkillable PID SECONDS   Keeps a process from ending for that long, as a hung file system would. A tracer can
 *                          hold even a killed process just before its exit.
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	if (argc != 3 || ptrace(PTRACE_SEIZE, atoi(argv[1]), NULL, (void *)PTRACE_O_TRACEEXIT)) {
		perror("unkillable");
		return 1;
	}
	puts("holding");
	fflush(stdout);
	sleep(atoi(argv[2]));
	return 0;
}
