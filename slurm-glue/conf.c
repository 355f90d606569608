/* Carries mpi.conf from slurmd to slurmstepd. SPDX-License-Identifier: GPL-2.0-or-later */
#include "glue.h"

#include <string.h>

/*
 * Every key is text here: Slurm's daemons die of a value that their parser rejects, while the
 * library explains it to the user. A test holds this list to the library's table.
 */
#define KEY(name) { .key = name, .type = S_P_STRING }
static s_p_options_t options[] = {
	KEY("PMIxEnv"),
	KEY("PMIxCliTmpDirBase"),
	KEY("PMIxCollFence"),
	KEY("PMIxDebug"),
	KEY("PMIxDirectConn"),
	KEY("PMIxTimeout"),
	KEY("PMIxShareServerTopology"),
	KEY("PMIxStore"),
	KEY("PMIxStallReport"),
	KEY("PMIxEndOnLostRank"),
	KEY("PMIxKillGrace"),
	KEY("PMIxRecover"),
	KEY("PMIxSummary"),
	KEY("PMIxTrace"),
	KEY("PMIxStacks"),
	KEY("PMIxStepLog"),
	KEY("PMIxTools"),
	KEY("PMIxMaxGroups"),
	KEY("PMIxTreeWidth"),
	KEY("PMIxLinkSpeed"),
	KEY("PMIxHierarchy"),
	KEY("PMIxRingOrder"),
	KEY("PMIxLibrary"),
	KEY("PMIxPMI"),
	KEY("PMIxMpirunVariables"),
	KEY("PMIxSpawn"),
	KEY("PMIxSpawnPrefix"),
	KEY("PMIxShareThread"),
	KEY("PMIxDirectStore"),
	KEY("PMIxDirectConnEarly"),
	KEY("PMIxDirectConnUCX"),
	KEY("PMIxDirectSameArch"),
	KEY("PMIxFenceBarrier"),
	KEY("PMIxNetDevicesUCX"),
	KEY("PMIxTlsUCX"),
	{ .key = NULL },
};

#define KEY_COUNT (sizeof(options) / sizeof(options[0]) - 1)

static char *assignments[KEY_COUNT + 1];

const char *const *conf_assignments(void)
{
	return (const char *const *) assignments;
}

static const char *value_of(const char *key)
{
	size_t length = strlen(key);

	for (char **assignment = assignments; *assignment; assignment++)
		if (!strncmp(*assignment, key, length) && (*assignment)[length] == '=')
			return *assignment + length + 1;
	return NULL;
}

extern void mpi_p_conf_options(s_p_options_t **all_options, int *count)
{
	transfer_s_p_options(all_options, options, count);
}

extern void mpi_p_conf_set(s_p_hashtbl_t *table)
{
	size_t count = 0;

	for (size_t i = 0; i < KEY_COUNT; i++)
		xfree(assignments[i]);
	for (size_t i = 0; table && i < KEY_COUNT; i++) {
		char *value = NULL;

		if (s_p_get_string(&value, options[i].key, table) && value)
			assignments[count++] = xstrdup_printf("%s=%s", options[i].key, value);
		xfree(value);
	}
}

extern s_p_hashtbl_t *mpi_p_conf_get(void)
{
	s_p_hashtbl_t *table = s_p_hashtbl_create(options);

	for (size_t i = 0; i < KEY_COUNT; i++) {
		/* Unquoted, a value would end at its first space. */
		char *quoted = value_of(options[i].key) ? xstrdup_printf("\"%s\"", value_of(options[i].key)) : NULL;

		if (quoted)
			s_p_parse_pair(table, options[i].key, quoted);
		xfree(quoted);
	}
	return table;
}

extern list_pointer mpi_p_conf_get_printable(void)
{
	list_pointer pairs = list_create(destroy_config_key_pair);

	for (size_t i = 0; i < KEY_COUNT; i++) {
		config_key_pair_t *pair = xmalloc(sizeof(*pair));

		pair->name = xstrdup(options[i].key);
		pair->value = xstrdup(value_of(options[i].key));
		list_append(pairs, pair);
	}
	list_sort(pairs, (ListCmpF) sort_key_pairs);
	return pairs;
}
