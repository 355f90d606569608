#!/bin/sh
# twice.sh FENCE: runs the fence program twice, and says ok if both runs did.
set -eu
"$1" data 100 >/dev/null

# libpmix counts a finalized client's disconnect against a pending fence, so no rank goes on until
# the first program has ended everywhere.
ended=ended.$SLURM_JOB_ID
echo >>"$ended"
until [ "$(wc -l <"$ended")" -eq "$SLURM_NTASKS" ]; do sleep 0.1; done
sleep 0.5

exec "$1" data 200
