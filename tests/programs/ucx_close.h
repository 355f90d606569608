#include <stddef.h>

/*
 * Replaces UCX's function, so that MPICH's finalize leaves its connections to close with the process. Over TCP it
 * would wait for answers from peers that may be in the launcher's barrier by then, and hang under any launcher.
 */
void *ucp_disconnect_nb(void *endpoint)
{
	(void)endpoint;
	return NULL;
}
