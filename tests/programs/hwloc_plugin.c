/* An hwloc plugin that stands in for the one called NAME, and leaves that name in the topology. */
#include <hwloc/plugins.h>

#define TEXT(name) TEXT_OF(name)
#define TEXT_OF(name) #name
#define SYMBOL(name) SYMBOL_OF(name)
#define SYMBOL_OF(name) hwloc_##name##_component

static int discover(struct hwloc_backend *backend, struct hwloc_disc_status *status)
{
	return hwloc_obj_add_info(hwloc_get_root_obj(backend->topology), "SeenBy", TEXT(NAME));
}

static struct hwloc_backend *instantiate(struct hwloc_topology *topology, struct hwloc_disc_component *component,
					 unsigned excluded_phases, const void *first, const void *second, const void *third)
{
	struct hwloc_backend *backend = hwloc_backend_alloc(topology, component);

	backend->discover = discover;
	return backend;
}

static struct hwloc_disc_component discovery = {
	.name = TEXT(NAME),
	.phases = HWLOC_DISC_PHASE_IO,
	.instantiate = instantiate,
	.priority = 10,
	.enabled_by_default = 1,
};

const struct hwloc_component SYMBOL(NAME) = {
	.abi = HWLOC_COMPONENT_ABI,
	.type = HWLOC_COMPONENT_TYPE_DISC,
	.data = &discovery,
};
