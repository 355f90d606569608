/*
 * A SPANK plugin, as sites have them. With PRIVATE_SHM defined it gives each task an empty /dev/shm. Its option
 * --image stands for one that starts a container. spank(8) gives these declarations.
 */
#include <sched.h>
#include <stddef.h>
#include <sys/mount.h>

const char plugin_name[] = "private";
const char plugin_type[] = "spank";
const unsigned plugin_version = SLURM_VERSION_NUMBER;
const unsigned spank_plugin_version = 1;

struct spank_option {
	const char *name, *argument_name, *usage;
	int has_argument, value;
	int (*callback)(int value, const char *argument, int is_remote);
};
int spank_option_register(void *spank, struct spank_option *option);

#ifdef PRIVATE_SHM
int slurm_spank_task_init_privileged(void)
{
	return unshare(CLONE_NEWNS) || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) ||
	       mount("tmpfs", "/dev/shm", "tmpfs", 0, NULL) ? -1 : 0;
}
#endif

int slurm_spank_init(void *spank)
{
	static struct spank_option image = {"image", "NAME", "Run in this image.", 1, 0, NULL};

	return spank_option_register(spank, &image);
}
