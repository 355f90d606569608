#!/bin/sh
# The task prolog of every test job: records which plugin prepared the task's environment.
if [ -n "$FENCELINE_VERSION" ]; then echo fenceline; else echo other; fi >>"$SLURM_TEST_WITNESS"
