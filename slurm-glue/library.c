/* Finds libfenceline.so. SPDX-License-Identifier: GPL-2.0-or-later */
#include "glue.h"

#include <dlfcn.h>
#include <libgen.h>
#include <pthread.h>
#include <stdlib.h>

static struct library library;
static bool is_open;

static const char *find_entries(void *handle)
{
	uint32_t (*abi)(void) = dlsym(handle, "fenceline_abi");

	if (!abi || abi() != FENCELINE_ABI)
		return "it does not match this mpi_pmix_rs.so; install both from one release";
#define FIND(entry) (library.entry = dlsym(handle, "fenceline_" #entry))
	if (FIND(launcher_start) && FIND(launcher_finish) && FIND(step_start) && FIND(task_start) && FIND(step_finish))
		return NULL;
	return dlerror();
}

static void open_once(void)
{
	Dl_info self;
	char *glue = dladdr(&library, &self) ? realpath(self.dli_fname, NULL) : NULL;
	char *path;
	const char *problem;
	void *handle;

	if (!glue) {
		slurm_error("fenceline: cannot tell where mpi_pmix_rs.so is: %m");
		return;
	}
	/* The library's threads call back into the glue, so neither may be unloaded. */
	dlopen(glue, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
	path = xstrdup_printf("%s/libfenceline.so", dirname(glue));
	handle = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
	problem = handle ? find_entries(handle) : dlerror();
	if (problem)
		slurm_error("fenceline: cannot use %s: %s", path, problem);
	is_open = !problem;
	xfree(path);
	free(glue);
}

const struct library *open_library(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, open_once);
	return is_open ? &library : NULL;
}
