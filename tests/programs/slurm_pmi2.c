/* A program that is linked with Slurm's own libpmi2. With the argument "spawn" it starts two more of itself. */
#include <slurm/pmi2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "expect.h"

static void ring(void)
{
	char own[16], left[16], right[16], key[16], value[16];
	int place, places, length;

	snprintf(own, sizeof own, "%d", rank);
	EXPECT(!PMIX_Ring(own, &place, &places, left, right, sizeof left) && places == size);
	snprintf(key, sizeof key, "at-%d", place);
	EXPECT(!PMI2_KVS_Put(key, own) && !PMI2_KVS_Fence());
	for (int side = -1; side <= 1; side += 2) {
		snprintf(key, sizeof key, "at-%d", (place + size + side) % size);
		EXPECT(!PMI2_KVS_Get(NULL, PMI2_ID_NULL, key, value, sizeof value, &length));
		EXPECT(!strcmp(value, side < 0 ? left : right));
	}
}

static void spawn(const char *self)
{
	char job[256] = "";
	int errors[2];
	MPID_Info preset = {.key = "port", .value = "here"};

	EXPECT(!PMI2_Job_Spawn(1, &self, (int[]){1}, (const char **[]){(const char *[]){"a;b", NULL}}, (int[]){2},
			       (int[]){0}, (const MPID_Info *[]){NULL}, 1, (const MPID_Info *[]){&preset}, job,
			       sizeof job, errors));
	EXPECT(job[0]);
}

static int child(const char *argument)
{
	char value[16];
	int length;

	EXPECT(size == 2 && !strcmp(argument, "a;b"));
	EXPECT(!PMI2_KVS_Get(NULL, PMI2_ID_NULL, "port", value, sizeof value, &length) && !strcmp(value, "here"));
	EXPECT(!PMI2_KVS_Fence() && !PMI2_Finalize());
	printf("child %d ok\n", rank);
	return 0;
}

int main(int argc, char **argv)
{
	char job[256], key[32], value[PMI2_MAX_VALLEN];
	int is_spawned, app, found, length;

	EXPECT(!PMI2_Init(&is_spawned, &size, &rank, &app) && app == 0);
	if (is_spawned)
		return child(argv[1]);
	if (argc > 1 && !rank)
		spawn(argv[0]);
	EXPECT(rank == atoi(getenv("SLURM_PROCID")) && size == atoi(getenv("SLURM_NTASKS")));
	EXPECT(!PMI2_Job_GetId(job, sizeof job));
	snprintf(key, sizeof key, "key-%d", rank);
	EXPECT(!PMI2_KVS_Put(key, "a;b=c d") && !PMI2_KVS_Fence());
	for (int other = 0; other < size; other++) {
		snprintf(key, sizeof key, "key-%d", other);
		EXPECT(!PMI2_KVS_Get(job, other, key, value, sizeof value, &length) && !strcmp(value, "a;b=c d"));
	}
	EXPECT(!PMI2_Info_GetJobAttr("PMI_process_mapping", value, sizeof value, &found) && found);
	EXPECT(!PMI2_Info_GetJobAttr("absent", value, sizeof value, &found) && !found);
	EXPECT(atoi(getenv("SLURM_LOCALID")) || !PMI2_Info_PutNodeAttr("node", getenv("SLURMD_NODENAME")));
	EXPECT(!PMI2_Info_GetNodeAttr("node", value, sizeof value, &found, 1) && found);
	EXPECT(!strcmp(value, getenv("SLURMD_NODENAME")));
	EXPECT(rank || !PMI2_Nameserv_publish("service", NULL, "port"));
	ring();
	EXPECT(!PMI2_Nameserv_lookup("service", NULL, value, sizeof value) && !strcmp(value, "port"));
	EXPECT(!PMI2_KVS_Fence() && !PMI2_Finalize());
	printf("rank %d ok\n", rank);
	return 0;
}
