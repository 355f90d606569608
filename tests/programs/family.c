/*
 * family HOSTS CHILDREN: rank 0 spawns that many children on those hosts. Every parent then asks about the children's
 * step, and every child about its parents', though the two steps never connect.
 */
#include "other_step.h"

/* A step can be asked about only while it runs. */
static void wait_for_go(void)
{
	while (access("go", F_OK))
		usleep(20000);
}

static int be_child(unsigned parents)
{
	pmix_value_t *parent;

	CHECK(PMIx_Get(&me, PMIX_PARENT_ID, NULL, 0, &parent));
	expect_size_of(parent->data.proc->nspace, parents);
	print_placement("parents", parent->data.proc->nspace);
	wait_for_go();
	CHECK(PMIx_Finalize(NULL, 0));
	return 0;
}

static void spawn(char *program, const char *hosts, int children)
{
	char parents[16];
	pmix_nspace_t namespace;
	pmix_info_t where = info(PMIX_HOST, hosts, PMIX_STRING);
	pmix_app_t app = {.cmd = program, .argv = (char *[]){program, parents, NULL}, .maxprocs = children};
	pmix_key_t key = "children";

	/* The children take the parent's libpmix. */
	if (getenv("LD_PRELOAD")) {
		app.env = calloc(2, sizeof *app.env);
		ENSURE(asprintf(app.env, "LD_PRELOAD=%s", getenv("LD_PRELOAD")) > 0);
	}
	snprintf(parents, sizeof parents, "%u", job_size);
	CHECK(PMIx_Spawn(&where, 1, &app, 1, namespace));
	CHECK(PMIx_Put(PMIX_GLOBAL, key, &(pmix_value_t){.type = PMIX_STRING, .data.string = namespace}));
	CHECK(PMIx_Commit());
}

int main(int argc, char **argv)
{
	pmix_value_t *children;

	start();
	if (argc == 2)
		return be_child(atoi(argv[1]));
	if (me.rank == 0)
		spawn(argv[0], argv[1], atoi(argv[2]));
	collect(NULL, 0);
	pmix_proc_t spawner = peer(0);
	CHECK(PMIx_Get(&spawner, "children", NULL, 0, &children));
	expect_size_of(children->data.string, atoi(argv[2]));
	print_placement("children", children->data.string);
	wait_for_go();
	return finish();
}
