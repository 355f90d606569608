/*
 * stock_model NODES RANKS_ON_EACH DIRECTORY PROGRAM...
 *
 * Stands in for Slurm's own plugin in a step too large for Slurm to run here. It gives libpmix's default store the
 * kinds of keys that the plugin gives, and runs PROGRAM as the last rank.
 */
#include <hwloc.h>
#include <pmix_server.h>
#include <sys/wait.h>

#include "rank.h"

static void *list;

static void add(void *to, const char *key, const void *value, pmix_data_type_t type)
{
	CHECK(PMIx_Info_list_add(to, key, value, type));
}

static void registered(pmix_status_t status)
{
	if (status != PMIX_OPERATION_SUCCEEDED)
		CHECK(status);
}

static void add_rank(pmix_rank_t rank, uint32_t node, bool is_local, uint16_t local_rank)
{
	void *about = PMIx_Info_list_start();
	pmix_data_array_t array;
	char host[32];

	snprintf(host, sizeof host, "node%u", node);
	add(about, PMIX_RANK, &rank, PMIX_PROC_RANK);
	add(about, PMIX_APPNUM, &(uint32_t){0}, PMIX_UINT32);
	add(about, PMIX_APPLDR, &(uint32_t){0}, PMIX_UINT32);
	add(about, PMIX_GLOBAL_RANK, &rank, PMIX_UINT32);
	add(about, PMIX_APP_RANK, &rank, PMIX_UINT32);
	if (is_local) {
		add(about, PMIX_LOCAL_RANK, &local_rank, PMIX_UINT16);
		add(about, PMIX_NODE_RANK, &local_rank, PMIX_UINT16);
	}
	add(about, PMIX_HOSTNAME, host, PMIX_STRING);
	add(about, PMIX_NODEID, &node, PMIX_UINT32);
	CHECK(PMIx_Info_list_convert(about, &array));
	add(list, PMIX_PROC_DATA, &array, PMIX_DATA_ARRAY);
	PMIx_Data_array_destruct(&array);
	PMIx_Info_list_release(about);
}

static void add_placement(uint32_t nodes, uint32_t each)
{
	char *names, *ranks, *map;
	size_t length;
	FILE *name_list = open_memstream(&names, &length), *rank_list = open_memstream(&ranks, &length);

	for (pmix_rank_t rank = 0; rank < job_size; rank++) {
		if (rank % each == 0)
			fprintf(name_list, "%snode%u", rank ? "," : "", rank / each);
		fprintf(rank_list, "%s%u", !rank ? "" : rank % each ? "," : ";", rank);
		add_rank(rank, rank / each, rank / each == nodes - 1, rank % each);
	}
	fclose(name_list);
	fclose(rank_list);
	CHECK(PMIx_generate_regex(names, &map));
	add(list, PMIX_NODE_MAP, map, PMIX_REGEX);
	CHECK(PMIx_generate_ppn(ranks, &map));
	add(list, PMIX_PROC_MAP, map, PMIX_REGEX);
}

static void add_topology(void)
{
	hwloc_topology_t topology;
	char *xml;
	int length;

	if (hwloc_topology_init(&topology) || hwloc_topology_load(topology) ||
	    hwloc_topology_export_xmlbuffer(topology, &xml, &length, 0))
		FAIL("cannot discover the topology: %m");
	add(list, PMIX_LOCAL_TOPO, xml, PMIX_STRING);
}

int main(int argc, char **argv)
{
	static pmix_server_module_t module;
	pmix_data_array_t job;
	char **variables = NULL, host[32];
	int status;

	if (argc < 5)
		FAIL("bad arguments");
	uint32_t nodes = atoi(argv[1]), each = atoi(argv[2]);
	job_size = nodes * each;
	me = (pmix_proc_t){.nspace = "model", .rank = job_size - 1};
	snprintf(host, sizeof host, "node%u", nodes - 1);
	setenv("PMIX_MCA_psec", "native", 0);
	pmix_info_t options[] = {info(PMIX_HOSTNAME, host, PMIX_STRING), info(PMIX_SERVER_TMPDIR, argv[3], PMIX_STRING)};
	CHECK(PMIx_server_init(&module, options, 2));

	list = PMIx_Info_list_start();
	add(list, PMIX_NSDIR, argv[3], PMIX_STRING);
	add(list, PMIX_JOB_SIZE, &job_size, PMIX_UINT32);
	add(list, PMIX_USERID, &(uint32_t){getuid()}, PMIX_UINT32);
	add_placement(nodes, each);
	add_topology();
	CHECK(PMIx_Info_list_convert(list, &job));
	registered(PMIx_server_register_nspace(me.nspace, each, job.array, job.size, NULL, NULL));
	registered(PMIx_server_register_client(&me, getuid(), getgid(), NULL, NULL, NULL));

	CHECK(PMIx_server_setup_fork(&me, &variables));
	while (*variables)
		putenv(*variables++);
	pid_t child = vfork();
	if (child == 0) {
		execv(argv[4], argv + 4);
		_exit(127);
	}
	_exit(child < 0 || waitpid(child, &status, 0) < 0 || status);
}
