/* A libpmix that reports VERSION. Every other function is found in the real one, on which it depends. */
#include <pmix.h>

const char *PMIx_Get_version(void)
{
	return "OpenPMIx " VERSION " (renamed for a test)";
}
