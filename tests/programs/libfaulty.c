/*
 * A libpmix whose thread fails when a rank publishes a number of seconds under one of these keys:
 *
 * fault.crash   it gets SIGSEGV
 * fault.block   it sleeps for that long
 * fault.spin    it uses the CPU for that long
 * fault.wait    it sleeps while another thread does that
 * fault.disk    it is in the kernel's state of disk wait for that long
 *
 * Every function but PMIx_server_init is found in the real libpmix, on which this depends.
 */
#include <dlfcn.h>
#include <pmix_server.h>
#include <pthread.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static pmix_server_publish_fn_t hosts_publish;

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static void *spin_until(void *end)
{
	while (now() < *(double *)end)
		continue;
	return NULL;
}

/* The parent of a vfork has that state until its child ends. */
static void wait_as_for_disk(unsigned seconds)
{
	if (!vfork()) {
		sleep(seconds);
		_exit(0);
	}
}

static pmix_status_t publish(const pmix_proc_t *proc, const pmix_info_t infos[], size_t count,
			     pmix_op_cbfunc_t callback, void *context)
{
	static int *volatile nowhere;
	pthread_t other;

	for (size_t i = 0; i < count; i++) {
		double end = now() + infos[i].value.data.uint32;

		if (!strcmp(infos[i].key, "fault.crash"))
			*nowhere = 0;
		while (!strcmp(infos[i].key, "fault.block") && now() < end)
			sleep(end - now() + 1);
		if (!strcmp(infos[i].key, "fault.spin"))
			spin_until(&end);
		if (!strcmp(infos[i].key, "fault.wait") && !pthread_create(&other, NULL, spin_until, &end))
			pthread_join(other, NULL);
		if (!strcmp(infos[i].key, "fault.disk"))
			wait_as_for_disk(infos[i].value.data.uint32);
	}
	return hosts_publish(proc, infos, count, callback, context);
}

pmix_status_t PMIx_server_init(pmix_server_module_t *module, pmix_info_t infos[], size_t count)
{
	__typeof__(PMIx_server_init) *real = dlsym(RTLD_NEXT, "PMIx_server_init");
	/* The host's table may be read-only. This header is the real library's, so the size is right. */
	static pmix_server_module_t changed;

	changed = *module;
	hosts_publish = changed.publish;
	changed.publish = publish;
	return real(&changed, infos, count);
}
