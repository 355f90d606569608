/* Compiled into each of the benchmark's ranks. With REPORT_CPU set, a rank prints at its exit the ms of CPU that it used. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static double cpu_milliseconds(void)
{
	struct timespec used;

	clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
	return used.tv_sec * 1e3 + used.tv_nsec / 1e6;
}

/* What the process had used when the program began, which includes Slurm's work in it before the exec. */
static double cpu_at_start;

__attribute__((constructor)) static void note_cpu(void)
{
	cpu_at_start = cpu_milliseconds();
}

__attribute__((destructor)) static void report_cpu(void)
{
	if (getenv("REPORT_CPU"))
		printf("cpu %f\n", cpu_milliseconds() - cpu_at_start);
}

/* Prints the CPU time since `before`, and the memory that is this process's alone. */
static inline void report_init(double before)
{
	double used = cpu_milliseconds() - before;
	FILE *file = fopen("/proc/self/status", "r");
	char line[256];
	unsigned kib = 0;

	while (file && fgets(line, sizeof line, file) && sscanf(line, "RssAnon: %u", &kib) != 1)
		;
	printf("init %f %f\n", used, kib / 1024.0);
}
