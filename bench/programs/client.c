/*
 * The rank of every benchmark row.
 *
 * client launch SIZE                connect, exchange that many bytes, read one rank's, finalize
 * client idle LOCK                  the same, but wait for the file's lock before finalizing
 * client init [alone]               print what connecting cost; unless alone, wait for all ranks
 * client fence GATE SIZE:ROUNDS...  time fences with that many bytes a rank
 * client get GATE                   time every rank getting from every rank, with no collection
 *
 * If TURNS names a Unix socket, the job takes turns with others: rank 0 sends a byte there, and waits
 * for one, before every few rounds and before it ends.
 *
 * The nodes share a kernel, so ranks start each round together at a gate in a mapped file, which
 * owes nothing to the plugin. Rank 0 prints the time from the first rank's start to the last one's end,
 * and the CPU time of all ranks.
 */
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>

#include "cost.h"
#include "rank.h"

enum { KIB = 1024, PAGE = 4 * KIB, HUGE_PAGE = 2 * KIB * KIB };
enum { COPIES_OF_A_REPLY = 3, ROUNDS_IN_A_TURN = 5, REPLY_THAT_FILLS_A_TURN = KIB * KIB, PEERS_CHECKED = 64 };

static struct {
	atomic_uint waiting, opened;
	struct {
		double began, ended, cpu;
	} ranks[];
} *gate;

static void map_gate(const char *path)
{
	size_t size = sizeof *gate + job_size * sizeof *gate->ranks;
	int file = open(path, O_RDWR | O_CREAT, 0600);

	if (file < 0 || ftruncate(file, size) ||
	    (gate = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)) == MAP_FAILED)
		FAIL("cannot map %s: %m", path);
}

static void pass_gate(void)
{
	unsigned opened = gate->opened;

	if (++gate->waiting == job_size) {
		gate->waiting = 0;
		gate->opened++;
		syscall(SYS_futex, &gate->opened, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
	}
	while (gate->opened == opened)
		syscall(SYS_futex, &gate->opened, FUTEX_WAIT, opened, NULL, NULL, 0);
}

static void await_turn(void)
{
	static int umpire;
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	char word = 0;

	if (!getenv("TURNS"))
		return;
	pass_gate();
	if (me.rank == 0) {
		snprintf(address.sun_path, sizeof address.sun_path, "%s", getenv("TURNS"));
		if (!umpire && connect(umpire = socket(AF_UNIX, SOCK_STREAM, 0), (void *)&address, sizeof address))
			FAIL("cannot reach %s: %m", address.sun_path);
		if (write(umpire, &word, 1) != 1 || read(umpire, &word, 1) != 1)
			FAIL("no turn came");
	}
	pass_gate();
}

static double milliseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

/*
 * A virtual machine's host takes free pages back, and whoever touches them next pays many times over.
 * Small and huge pages come from different lists, so the advice says which to warm.
 */
static void warm_memory(size_t size, int advice)
{
	char *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (pages == MAP_FAILED)
		FAIL("cannot map %zu bytes: %m", size);
	madvise(pages, size, advice);
	for (size_t at = 0; at < size; at += PAGE)
		pages[at] = 1;
	pass_gate();
	munmap(pages, size);
}

static void begin_round(void)
{
	pass_gate();
	gate->ranks[me.rank].cpu = -cpu_milliseconds();
	gate->ranks[me.rank].began = milliseconds();
}

static void end_round(const char *name)
{
	gate->ranks[me.rank].ended = milliseconds();
	gate->ranks[me.rank].cpu += cpu_milliseconds();
	pass_gate();
	if (me.rank)
		return;
	double began = gate->ranks[0].began, ended = 0, cpu = 0;
	for (pmix_rank_t rank = 0; rank < job_size; rank++) {
		began = gate->ranks[rank].began < began ? gate->ranks[rank].began : began;
		ended = gate->ranks[rank].ended > ended ? gate->ranks[rank].ended : ended;
		cpu += gate->ranks[rank].cpu;
	}
	printf("ranks-cpu %s %f\nsample %s %f\n", name, cpu, name, ended - began);
}

static void exchange(size_t size)
{
	put_pattern("launch", 0, size);
	collect(NULL, 0);
	expect_collected((me.rank + 1) % job_size, "launch", size);
}

static void idle(const char *lock)
{
	exchange(4 * KIB);
	puts("idle");
	if (flock(open(lock, O_RDONLY), LOCK_SH))
		FAIL("cannot lock %s: %m", lock);
}

/*
 * One key is overwritten, because libpmix resends every key at every fence. A client keeps the first
 * value that it reads, so each pair of ranks is checked in one round, and the rounds share the pairs.
 * In a large job a rank checks about PEERS_CHECKED others, since each check may be a call to the server.
 * A size carries the earlier ones along, so they must be far smaller.
 */
static void fences(const char *plan)
{
	size_t size;
	unsigned rounds;
	char key[32];

	if (sscanf(plan, "%zu:%u", &size, &rounds) != 2 || !rounds)
		FAIL("%s is not SIZE:ROUNDS", plan);
	/* The node's first rank warms memory for its server. */
	size_t needed = env_number("SLURM_LOCALID") ? PAGE : COPIES_OF_A_REPLY * size * job_size;
	unsigned stride = (job_size + PEERS_CHECKED - 1) / PEERS_CHECKED;
	snprintf(key, sizeof key, "fence-%zu", size);
	for (unsigned round = 0; round < rounds; round++) {
		if (round % ROUNDS_IN_A_TURN == 0 || size * job_size >= REPLY_THAT_FILLS_A_TURN) {
			await_turn();
			if (size)
				warm_memory(needed > PAGE ? needed + 2 * HUGE_PAGE : PAGE, MADV_HUGEPAGE);
		}
		if (size) {
			/* A rank of the same node would read the new value in place of the last round's. */
			pass_gate();
			put_pattern(key, round, size);
			warm_memory(needed, MADV_NOHUGEPAGE);
		}
		begin_round();
		if (size)
			collect(NULL, 0);
		else
			barrier();
		end_round(key);
		for (pmix_rank_t rank = me.rank % stride; size && rank < job_size; rank += stride)
			if (rank != me.rank && (me.rank * (job_size + 1) + rank / stride) % rounds == round &&
			    !has_pattern(rank, key, round, size, flag(PMIX_IMMEDIATE)))
				FAIL("rank %u's %s has the wrong bytes in round %u", rank, key, round);
	}
}

static void get_all(void)
{
	pmix_info_t patience = info(PMIX_TIMEOUT, &(int){300}, PMIX_INT);

	put_pattern("direct", 0, KIB);
	barrier();
	begin_round();
	for (pmix_rank_t ahead = 1; ahead < job_size; ahead++)
		if (!has_pattern((me.rank + ahead) % job_size, "direct", 0, KIB, patience))
			FAIL("rank %u's value has the wrong bytes", (me.rank + ahead) % job_size);
	end_round("get");
}

int main(int argc, char **argv)
{
	const char *mode = argc > 1 ? argv[1] : "";
	double before = cpu_milliseconds();

	start();
	if (!strcmp(mode, "launch") && argc == 3) {
		exchange(atoi(argv[2]));
	} else if (!strcmp(mode, "init")) {
		report_init(before);
		if (argc == 2)
			barrier();
	} else if (!strcmp(mode, "idle") && argc == 3) {
		idle(argv[2]);
	} else if (!strcmp(mode, "fence") && argc > 3) {
		map_gate(argv[2]);
		/* The first fence opens links, which the launch row counts. */
		barrier();
		for (int i = 3; i < argc; i++)
			fences(argv[i]);
		await_turn();
	} else if (!strcmp(mode, "get") && argc == 3) {
		map_gate(argv[2]);
		get_all();
	} else {
		FAIL("bad arguments");
	}
	CHECK(PMIx_Finalize(NULL, 0));
	return 0;
}
