/*
 * The least that a PMIx host can do: one rank, the cheapest settings, and every answer at once.
 * It runs as each node's task under srun --mpi=none.
 *
 * floor topology FILE               discover the hardware
 * floor record FILE DIR PROGRAM...  exchange libpmix's blobs through DIR, and keep the replies there
 * floor replay FILE DIR PROGRAM...  answer from DIR; the program must put the same data as before
 * floor link FILE DIR PROGRAM...    really carry the fences, with the least work that TCP allows
 */
#include <fcntl.h>
#include <hwloc.h>
#include <pmix_server.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "rank.h"
#include "star.h"

enum { MOST_FENCES = 1024, MOST_NODES = 4096 };

static const char *directory;
static bool recording, linked;
static pmix_byte_object_t fence_replies[MOST_FENCES], get_replies[MOST_NODES];

static char *text(const char *format, ...)
{
	char *made;
	va_list arguments;

	va_start(arguments, format);
	if (vasprintf(&made, format, arguments) < 0)
		FAIL("out of memory");
	va_end(arguments);
	return made;
}

/* Empty if there is no such file. */
static pmix_byte_object_t map(const char *path)
{
	struct stat about;
	int file = open(path, O_RDONLY);

	if (file < 0)
		return (pmix_byte_object_t){0};
	char *bytes = fstat(file, &about) ? MAP_FAILED :
					    mmap(NULL, about.st_size, PROT_READ, MAP_SHARED | MAP_POPULATE, file, 0);
	if (bytes == MAP_FAILED)
		FAIL("cannot map %s: %m", path);
	close(file);
	return (pmix_byte_object_t){bytes, about.st_size};
}

static pmix_byte_object_t await(const char *path)
{
	while (access(path, F_OK))
		usleep(20000);
	return map(path);
}

/* The file appears whole. */
static void save(const char *path, const pmix_byte_object_t *pieces, size_t count)
{
	char *draft = text("%s.draft", path);
	FILE *file = fopen(draft, "w");

	for (size_t i = 0; file && i < count; i++)
		fwrite(pieces[i].bytes, 1, pieces[i].size, file);
	if (!file || ferror(file) || fclose(file) || rename(draft, path))
		FAIL("cannot write %s: %m", path);
}

static pmix_byte_object_t record_fence(unsigned number, pmix_byte_object_t own)
{
	char *joined = text("%s/fence.%u", directory, number);

	save(text("%s.%u", joined, me.rank), &own, 1);
	if (me.rank == 0) {
		pmix_byte_object_t parts[job_size];
		for (unsigned node = 0; node < job_size; node++)
			parts[node] = await(text("%s.%u", joined, node));
		save(joined, parts, job_size);
	}
	return await(joined);
}

static pmix_status_t fence(const pmix_proc_t procs[], size_t proc_count, const pmix_info_t infos[],
			   size_t info_count, char *data, size_t size, pmix_modex_cbfunc_t answer, void *context)
{
	static unsigned number;
	pmix_byte_object_t reply = {0};

	if (linked) {
		star_enter((pmix_byte_object_t){data, size}, answer, context);
		free(data);
		return PMIX_SUCCESS;
	}
	if (size) {
		if (number == MOST_FENCES)
			FAIL("more than %d fences", MOST_FENCES);
		reply = recording ? record_fence(number, (pmix_byte_object_t){data, size}) : fence_replies[number];
		number++;
	}
	free(data);
	answer(PMIX_SUCCESS, reply.bytes, reply.size, context, NULL, NULL);
	return PMIX_SUCCESS;
}

static void record_commit(pmix_status_t status, char *data, size_t size, void *context)
{
	if (status == PMIX_SUCCESS && size)
		save(text("%s/commit.%u", directory, me.rank), &(pmix_byte_object_t){data, size}, 1);
}

static pmix_status_t get(const pmix_proc_t *proc, const pmix_info_t infos[], size_t info_count,
			 pmix_modex_cbfunc_t answer, void *context)
{
	if (proc->rank >= job_size)
		return PMIX_ERR_NOT_FOUND;
	pmix_byte_object_t reply = get_replies[proc->rank];
	if (recording) {
		reply = await(text("%s/commit.%u", directory, proc->rank));
		close(creat(text("%s/gets", directory), 0644));
	}
	answer(PMIX_SUCCESS, reply.bytes, reply.size, context, NULL, NULL);
	return PMIX_SUCCESS;
}

static void load_replies(void)
{
	for (unsigned number = 0; number < MOST_FENCES; number++)
		if (!(fence_replies[number] = map(text("%s/fence.%u", directory, number))).size)
			break;
	if (!access(text("%s/gets", directory), F_OK))
		for (unsigned rank = 0; rank < job_size; rank++)
			get_replies[rank] = map(text("%s/commit.%u", directory, rank));
}

/* NULL means discovery. */
static hwloc_topology_t load_topology(const char *xml)
{
	hwloc_topology_t topology;

	if (hwloc_topology_init(&topology) ||
	    (xml && hwloc_topology_set_xmlbuffer(topology, xml, strlen(xml) + 1)) ||
	    hwloc_topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_IMPORTANT) ||
	    hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_IS_THISSYSTEM) || hwloc_topology_load(topology))
		FAIL("cannot load the topology: %m");
	return topology;
}

static void save_topology(const char *path)
{
	char *xml;
	int size;

	if (hwloc_topology_export_xmlbuffer(load_topology(NULL), &xml, &size, 0))
		FAIL("cannot export the topology: %m");
	save(path, &(pmix_byte_object_t){xml, size}, 1);
}

static void registered(pmix_status_t status)
{
	if (status != PMIX_OPERATION_SUCCEEDED)
		CHECK(status);
}

static void serve(const char *xml)
{
	static pmix_server_module_t module = {.fence_nb = fence, .direct_modex = get};
	char *nodes = "raw:n0", *ranks = "raw:0";
	pmix_info_t options[2] = {info(PMIX_HOSTNAME, text("n%u", me.rank), PMIX_STRING), {.key = PMIX_TOPOLOGY2}};
	static pmix_topology_t topology = {.source = "hwloc"};

	topology.topology = load_topology(xml);
	options[1].value = (pmix_value_t){.type = PMIX_TOPO, .data.topo = &topology};
	CHECK(PMIx_server_init(&module, options, 2));

	for (unsigned node = 1; node < job_size; node++) {
		nodes = text("%s,n%u", nodes, node);
		ranks = text("%s;%u", ranks, node);
	}
	pmix_info_t job[] = {
		info(PMIX_JOB_SIZE, &job_size, PMIX_UINT32),
		info(PMIX_USERID, &(uint32_t){getuid()}, PMIX_UINT32),
		info(PMIX_NODE_MAP, nodes, PMIX_STRING),
		info(PMIX_PROC_MAP, ranks, PMIX_STRING),
		info(PMIX_HWLOC_XML_V2, xml, PMIX_STRING),
	};
	registered(PMIx_server_register_nspace(me.nspace, 1, job, sizeof job / sizeof *job, NULL, NULL));
	registered(PMIx_server_register_client(&me, getuid(), getgid(), NULL, NULL, NULL));
	if (recording)
		CHECK(PMIx_server_dmodex_request(&me, record_commit, NULL));
}

static int run(char **program)
{
	char **variables = NULL;
	int status;

	CHECK(PMIx_server_setup_fork(&me, &variables));
	while (*variables)
		putenv(*variables++);
	pid_t child = vfork();
	if (child == 0) {
		execvp(*program, program);
		_exit(127);
	}
	return child < 0 || waitpid(child, &status, 0) < 0 || status;
}

int main(int argc, char **argv)
{
	if (argc == 3 && !strcmp(argv[1], "topology")) {
		save_topology(argv[2]);
		return 0;
	}
	if (argc < 5 || (strcmp(argv[1], "record") && strcmp(argv[1], "replay") && strcmp(argv[1], "link")))
		FAIL("bad arguments");
	me = (pmix_proc_t){.nspace = "floor", .rank = env_number("SLURM_PROCID")};
	job_size = env_number("SLURM_NTASKS");
	recording = !strcmp(argv[1], "record");
	linked = !strcmp(argv[1], "link");
	directory = argv[3];
	const char *xml = map(argv[2]).bytes;
	if (!xml || job_size > MOST_NODES)
		FAIL("it takes a topology file, and at most %d nodes", MOST_NODES);

	setenv("PMIX_MCA_gds", "hash", 0);
	setenv("PMIX_MCA_psec", "native", 0);
	setenv("PMIX_MCA_psensor", "^file,heartbeat", 0);
	setenv("PMIX_MCA_pcompress_base_limit", "2000000000", 0);
	setenv("HWLOC_PLUGINS_PATH", "", 0);
	if (linked)
		star_open();
	else if (!recording)
		load_replies();
	serve(xml);
	if (linked)
		star_watch();
	/* A plugin does not change these for the job. */
	unsetenv("HWLOC_PLUGINS_PATH");
	unsetenv("PMIX_MCA_pcompress_base_limit");
	_exit(run(argv + 4));
}
