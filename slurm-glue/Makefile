# Builds mpi_pmix_rs.so with a C compiler alone:
#
#     make SLURM_SOURCE=DIR [SLURM_VERSION=x.y.z] [OUT=DIR]
#
# Slurm's tree need not be configured. Slurm loads a plugin only if it was built for that very
# version, which is read from the tree's META unless given. Relative paths start at this directory.

OUT ?= .
CFLAGS ?= -O2
WARNINGS ?= -Wall -Wextra -Werror
SLURM_VERSION ?= $(shell awk '$$1 == "Version:" { print $$2; exit }' '$(SLURM_SOURCE)/META')

# awk reads the 05 of 22.05 as decimal.
version_number = $(shell echo '$(SLURM_VERSION)' | \
	awk -F. '/^[0-9]+\.[0-9]+\.[0-9]+/ { printf "0x%02x%02x%02x", $$1, $$2, $$3 }')

# What configure would have written. Slurm's tree is searched first, so its own files win.
define version_header
#pragma once
#define SLURM_VERSION_NUMBER $(version_number)
#ifndef SLURM_VERSION_NUM
#define SLURM_VERSION_NUM(a, b, c) ((a) * 65536 + (b) * 256 + (c))
#define SLURM_VERSION_MAJOR(a) ((a) / 65536 % 256)
#define SLURM_VERSION_MINOR(a) ((a) / 256 % 256)
#define SLURM_VERSION_MICRO(a) ((a) % 256)
#endif
endef

ifeq ($(wildcard $(SLURM_SOURCE)/slurm/slurm.h),)
$(error SLURM_SOURCE must name a Slurm source tree; "$(SLURM_SOURCE)" has no slurm/slurm.h)
endif
ifeq ($(version_number),)
$(error SLURM_VERSION must look like 22.05.8, not "$(SLURM_VERSION)")
endif

# Always rebuilt: file times cannot tell that SLURM_SOURCE names another tree. The rename keeps a
# running slurmd's copy intact. Binding is lazy because no Slurm program defines every symbol.
.PHONY: glue
glue: export VERSION_HEADER = $(version_header)
glue:
	@mkdir -p '$(OUT)'
	@echo 'Building mpi_pmix_rs.so for Slurm $(SLURM_VERSION)'
	@set -e; work=$$(mktemp -d '$(OUT)/.glue.XXXXXX'); trap 'rm -rf "$$work"' EXIT; \
	mkdir "$$work/slurm"; \
	: >"$$work/config.h"; \
	printf '%s\n' "$$VERSION_HEADER" >"$$work/slurm/slurm_version.h"; \
	$(CC) $(CPPFLAGS) $(CFLAGS) $(WARNINGS) -fPIC -shared -D_GNU_SOURCE \
		-I../include -isystem '$(SLURM_SOURCE)' -isystem "$$work" \
		-o "$$work/mpi_pmix_rs.so" $(wildcard *.c) $(LDFLAGS) -Wl,-z,lazy -ldl -lpthread; \
	mv "$$work/mpi_pmix_rs.so" '$(OUT)/'
