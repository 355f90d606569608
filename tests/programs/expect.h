/* For programs that are built without libpmix, and so cannot use rank.h. */
#include <stdio.h>
#include <stdlib.h>

static int rank, size;

#define EXPECT(condition)                                                                                              \
	do {                                                                                                           \
		if (!(condition)) {                                                                                    \
			fprintf(stderr, "rank %d: line %d: not %s\n", rank, __LINE__, #condition);                     \
			exit(1);                                                                                       \
		}                                                                                                      \
	} while (0)
