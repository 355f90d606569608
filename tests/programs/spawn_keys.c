/* spawn_keys PREFIX POLICY COMMAND...: spawns COMMAND, and requires that prefix, that binding and labelled output. */
#include "rank.h"

int main(int argc, char **argv)
{
	if (argc < 4)
		FAIL("usage: spawn_keys PREFIX POLICY COMMAND...");
	start();

	pmix_info_t keys[] = {
		info(PMIX_EXEC_AGENT, argv[1], PMIX_STRING),
		info(PMIX_BINDTO, argv[2], PMIX_STRING),
		flag(PMIX_IOF_TAG_OUTPUT),
	};
	pmix_app_t app = {.cmd = argv[3], .argv = &argv[3], .maxprocs = 1};
	pmix_nspace_t child;

	for (size_t i = 0; i < 3; i++)
		keys[i].flags |= PMIX_INFO_REQD;
	pmix_status_t status = PMIx_Spawn(keys, 3, &app, 1, child);
	puts(status == PMIX_SUCCESS ? "spawned" : status == PMIX_ERR_NOT_SUPPORTED ? "not supported" : "failed");
	return finish();
}
