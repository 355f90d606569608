/*
 * Prints the job as this rank sees it: one line of tab-separated NAME=VALUE, with ? for a key that
 * is missing or has the wrong type. Names that start with "slurm" are Slurm's word, to compare with.
 */
#include <limits.h>

#include "rank.h"

static void print_procs(const pmix_proc_t *procs, size_t count)
{
	for (size_t i = 0; i < count; i++)
		printf("%s%u", i ? "," : "", procs[i].rank);
}

static void print_value(pmix_rank_t rank, const char *key, pmix_data_type_t type,
			const pmix_info_t *directives, size_t count)
{
	pmix_proc_t owner = peer(rank);
	pmix_value_t *value;

	if (PMIx_Get(&owner, key, directives, count, &value) != PMIX_SUCCESS) {
		printf("?");
		return;
	}
	if (value->type != type)
		printf("?type%d", value->type);
	else if (type == PMIX_STRING)
		printf("%s", value->data.string);
	else if (type == PMIX_BOOL)
		printf("%s", value->data.flag ? "true" : "false");
	else if (type == PMIX_UINT16)
		printf("%u", value->data.uint16);
	else if (type == PMIX_DATA_ARRAY)
		print_procs(value->data.darray->array, value->data.darray->size);
	else
		printf("%u", value->data.uint32);
	PMIX_VALUE_RELEASE(value);
}

static void show(const char *name, pmix_rank_t rank, const char *key, pmix_data_type_t type)
{
	pmix_info_t immediate = flag(PMIX_IMMEDIATE);

	printf("\t%s=", name);
	print_value(rank, key, type, &immediate, 1);
}

static void show_application(void)
{
	pmix_value_t *number;

	CHECK(PMIx_Get(&me, PMIX_APPNUM, NULL, 0, &number));
	pmix_info_t mine[] = {flag(PMIX_IMMEDIATE), flag(PMIX_APP_INFO),
			      info(PMIX_APPNUM, &number->data.uint32, PMIX_UINT32)};
	PMIX_VALUE_RELEASE(number);

	show("apps", PMIX_RANK_WILDCARD, PMIX_JOB_NUM_APPS, PMIX_UINT32);
	show("appnum", me.rank, PMIX_APPNUM, PMIX_UINT32);
	show("pset_name", me.rank, PMIX_PSET_NAME, PMIX_STRING);
	show("app_rank", me.rank, PMIX_APP_RANK, PMIX_PROC_RANK);
	printf("\tapp_size=");
	print_value(PMIX_RANK_WILDCARD, PMIX_APP_SIZE, PMIX_UINT32, mine, 3);
	printf("\tapp_leader=");
	print_value(PMIX_RANK_WILDCARD, PMIX_APPLDR, PMIX_PROC_RANK, mine, 3);
	printf("\tapp_max_procs=");
	print_value(PMIX_RANK_WILDCARD, PMIX_MAX_PROCS, PMIX_UINT32, mine, 3);
	printf("\tapp_directory=");
	print_value(PMIX_RANK_WILDCARD, PMIX_WDIR, PMIX_STRING, mine, 3);
	printf("\tapp_argv=");
	print_value(PMIX_RANK_WILDCARD, PMIX_APP_ARGV, PMIX_STRING, mine, 3);
}

/* The next rank, and its node. */
static void show_next(void)
{
	pmix_proc_t next = peer((me.rank + 1) % job_size);
	pmix_value_t *host;

	show("next_spawned", next.rank, PMIX_SPAWNED, PMIX_BOOL);
	show("next_reincarnation", next.rank, PMIX_REINCARNATION, PMIX_UINT32);
	show("next_local_rank", next.rank, PMIX_LOCAL_RANK, PMIX_UINT16);
	show("next_node", next.rank, PMIX_NODEID, PMIX_UINT32);

	CHECK(PMIx_Get(&next, PMIX_HOSTNAME, NULL, 0, &host));
	pmix_info_t node[] = {flag(PMIX_IMMEDIATE), flag(PMIX_NODE_INFO), info(PMIX_HOSTNAME, host->data.string, PMIX_STRING)};
	printf("\tnext_node_size=");
	print_value(PMIX_RANK_WILDCARD, PMIX_NODE_SIZE, PMIX_UINT32, node, 3);
	printf("\tnext_local_size=");
	print_value(PMIX_RANK_WILDCARD, PMIX_LOCAL_SIZE, PMIX_UINT32, node, 3);
	printf("\tnext_local_leader=");
	print_value(PMIX_RANK_WILDCARD, PMIX_LOCALLDR, PMIX_PROC_RANK, node, 3);
}

static void show_maps(const char *host)
{
	pmix_info_t immediate = flag(PMIX_IMMEDIATE);
	pmix_proc_t *peers;
	size_t count;
	char *nodes;

	show("anl_map", PMIX_RANK_WILDCARD, PMIX_ANL_MAP, PMIX_STRING);
	printf("\thosts=");
	for (pmix_rank_t rank = 0; rank < job_size; rank++) {
		printf("%s", rank ? "," : "");
		print_value(rank, PMIX_HOSTNAME, PMIX_STRING, &immediate, 1);
	}
	CHECK(PMIx_Resolve_nodes(me.nspace, &nodes));
	printf("\tresolved_nodes=%s\tresolved_peers=", nodes);
	CHECK(PMIx_Resolve_peers(host, me.nspace, &peers, &count));
	print_procs(peers, count);
}

static const char *usability(pmix_rank_t rank, const char *key)
{
	pmix_proc_t owner = peer(rank);
	pmix_info_t optional = flag(PMIX_OPTIONAL);
	pmix_value_t *path;

	if (PMIx_Get(&owner, key, &optional, 1, &path) != PMIX_SUCCESS)
		return "unnamed";
	return access(path->data.string, W_OK | X_OK) ? "no" : "yes";
}

int main(void)
{
	const pmix_rank_t job = PMIX_RANK_WILDCARD;
	char host[HOST_NAME_MAX + 1];

	gethostname(host, sizeof host);
	start();
	printf("rank=%u\tnamespace=%s\tslurm_host=%s", me.rank, me.nspace, host);
	printf("\tslurm_rank=%u\tslurm_node=%u\tslurm_step=%u.%u", env_number("SLURM_PROCID"),
	       env_number("SLURM_NODEID"), env_number("SLURM_JOB_ID"), env_number("SLURM_STEP_ID"));

	show("job_size", job, PMIX_JOB_SIZE, PMIX_UINT32);
	show("universe", job, PMIX_UNIV_SIZE, PMIX_UINT32);
	show("max_procs", job, PMIX_MAX_PROCS, PMIX_UINT32);
	show("nodes", job, PMIX_NUM_NODES, PMIX_UINT32);
	show("local_size", job, PMIX_LOCAL_SIZE, PMIX_UINT32);
	show("local_peers", job, PMIX_LOCAL_PEERS, PMIX_STRING);
	show("local_procs", job, PMIX_LOCAL_PROCS, PMIX_DATA_ARRAY);
	show("local_leader", job, PMIX_LOCALLDR, PMIX_PROC_RANK);
	show("tmpdir", job, PMIX_TMPDIR, PMIX_STRING);
	show("nsdir", job, PMIX_NSDIR, PMIX_STRING);
	printf("\ttmpdir_usable=%s\tnsdir_usable=%s", usability(job, PMIX_TMPDIR), usability(job, PMIX_NSDIR));
	printf("\tprocdir_usable=%s", usability(me.rank, PMIX_PROCDIR));
	show("session", job, PMIX_SESSION_ID, PMIX_UINT32);
	show("job_id", job, PMIX_JOBID, PMIX_STRING);
	show("job_namespace", job, PMIX_NSPACE, PMIX_STRING);
	show("server_namespace", job, PMIX_SERVER_NSPACE, PMIX_STRING);
	show("server_rank", job, PMIX_SERVER_RANK, PMIX_PROC_RANK);
	show("aliases", job, PMIX_HOSTNAME_ALIASES, PMIX_STRING);
	show("node_size", job, PMIX_NODE_SIZE, PMIX_UINT32);
	show("oversubscribed", job, PMIX_NODE_OVERSUBSCRIBED, PMIX_BOOL);
	show("host", me.rank, PMIX_HOSTNAME, PMIX_STRING);
	show("node", me.rank, PMIX_NODEID, PMIX_UINT32);
	show("local_rank", me.rank, PMIX_LOCAL_RANK, PMIX_UINT16);
	show("node_rank", me.rank, PMIX_NODE_RANK, PMIX_UINT16);
	show("global_rank", me.rank, PMIX_GLOBAL_RANK, PMIX_PROC_RANK);
	show_application();
	show_next();
	show_maps(host);
	printf("\n");

	barrier();
	return finish();
}
