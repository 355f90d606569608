/* What the PMIx rank programs share. A program that is content prints "rank N ok". */
#pragma once

#include <pmix.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static pmix_proc_t me;
static uint32_t job_size;

#define FAIL(format, ...) \
	(fprintf(stderr, "rank %u: " format "\n", me.rank, ##__VA_ARGS__), exit(1))

#define CHECK(call) \
	do { \
		pmix_status_t status_ = (call); \
		if (status_ != PMIX_SUCCESS) \
			FAIL("%s: %s", #call, PMIx_Error_string(status_)); \
	} while (0)

static inline pmix_proc_t peer(pmix_rank_t rank)
{
	pmix_proc_t proc = me;
	proc.rank = rank;
	return proc;
}

static inline pmix_info_t info(const char *key, const void *value, pmix_data_type_t type)
{
	pmix_info_t made = {0};
	CHECK(PMIx_Info_load(&made, key, value, type));
	return made;
}

static inline pmix_info_t flag(const char *key)
{
	return info(key, &(bool){true}, PMIX_BOOL);
}

static inline unsigned env_number(const char *name)
{
	const char *text = getenv(name);
	if (!text)
		FAIL("%s is not set", name);
	return strtoul(text, NULL, 10);
}

static inline void start(void)
{
	pmix_value_t *size;

	setvbuf(stdout, NULL, _IOLBF, 1 << 16);
	CHECK(PMIx_Init(&me, NULL, 0));
	pmix_proc_t job = peer(PMIX_RANK_WILDCARD);
	CHECK(PMIx_Get(&job, PMIX_JOB_SIZE, NULL, 0, &size));
	job_size = size->data.uint32;
	PMIX_VALUE_RELEASE(size);
}

static inline int finish(void)
{
	pmix_rank_t rank = me.rank;
	CHECK(PMIx_Finalize(NULL, 0));
	printf("rank %u ok\n", rank);
	return 0;
}

/* A fence over the whole job, without data. */
static inline void barrier(void)
{
	CHECK(PMIx_Fence(NULL, 0, NULL, 0));
}

/* A fence with data; NULL means the whole job. */
static inline void collect(const pmix_proc_t *members, size_t count)
{
	pmix_info_t with_data = flag(PMIX_COLLECT_DATA);
	CHECK(PMIx_Fence(members, count, &with_data, 1));
}

/* Bytes that differ by rank and round, and that do not compress. The caller frees them. */
static inline char *pattern(pmix_rank_t rank, unsigned round, size_t size)
{
	uint64_t state = ((uint64_t)rank << 32 | round) * 0x9e3779b97f4a7c15u + 1;
	char *bytes = malloc(size);
	if (!bytes)
		FAIL("out of memory");
	for (size_t i = 0; i < size; i++) {
		state = state * 0xd1342543de82ef95u + 1;
		bytes[i] = state >> 56;
	}
	return bytes;
}

static inline void put_pattern(const char *name, unsigned round, size_t size)
{
	pmix_value_t value = {.type = PMIX_BYTE_OBJECT};
	pmix_key_t key = {0};

	strncpy(key, name, PMIX_MAX_KEYLEN);
	value.data.bo = (pmix_byte_object_t){pattern(me.rank, round, size), size};
	CHECK(PMIx_Put(PMIX_GLOBAL, key, &value));
	CHECK(PMIx_Commit());
	free(value.data.bo.bytes);
}

/* Gets a rank's value under one directive, and tells whether it is that round's pattern. */
static inline bool has_pattern(pmix_rank_t rank, const char *key, unsigned round, size_t size,
			       pmix_info_t directive)
{
	pmix_proc_t owner = peer(rank);
	pmix_value_t *value;

	pmix_status_t status = PMIx_Get(&owner, key, &directive, 1, &value);
	if (status != PMIX_SUCCESS)
		FAIL("get of rank %u's %s: %s", rank, key, PMIx_Error_string(status));
	char *expected = pattern(rank, round, size);
	bool same = value->type == PMIX_BYTE_OBJECT && value->data.bo.size == size &&
		    !memcmp(value->data.bo.bytes, expected, size);
	free(expected);
	PMIX_VALUE_RELEASE(value);
	return same;
}

/* PMIX_IMMEDIATE keeps direct modex from making up for a fence that lost data. */
static inline void expect_collected(pmix_rank_t rank, const char *key, size_t size)
{
	if (!has_pattern(rank, key, 0, size, flag(PMIX_IMMEDIATE)))
		FAIL("rank %u's %s has the wrong bytes", rank, key);
}
