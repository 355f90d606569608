/*
 * A SPANK plugin that draws out the moment when n0's slurmstepd takes on the user's ids and drops them again.
 * Compile it with -DRELEASE=Slurm's version number.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NOBODY = 65534, CHANGES = 500 };

const char plugin_name[] = "changing_ids", plugin_type[] = "spank";
const unsigned plugin_version = RELEASE, spank_plugin_version = 1;

int slurm_spank_user_init(void)
{
	char host[64] = "";

	if (gethostname(host, sizeof host) || strcmp(host, "n0"))
		return 0;
	for (int change = 1; change <= CHANGES; change++) {
		if (seteuid(change % 2 ? NOBODY : 0))
			abort();
		usleep(1000);
	}
	return 0;
}
