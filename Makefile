# make plugin         build the plugin into target/plugin/SUITE/
# make install        copy what make plugin built to DESTDIR and PREFIX (/usr/local)
# make deb            build a Debian package into target/deb/
# make demo           run an MPI program through it on a throw-away cluster
# make test           run every test
# make cluster-test   run the tests on real clusters alone
# make guest-test     run the tests that need cgroups, in a QEMU guest; SUITE is trixie or forky
# make simulate       run a million simulated steps, or those of SEEDS=FROM..TO, and a million groups
# make planted-bugs   show that the simulator catches known bugs
# make fuzz           fuzz what root reads from other nodes and from the PMIx server, and PMI, for 15 minutes
# make soak           launch, cancel and fence for a long time; LAUNCHES, FENCES and SETS are its counts
# make bench          time Fenceline against Slurm's own plugin, into target/bench/
# make bench-scale    simulate fences on up to 16,384 nodes
# make features       print which features work under Fenceline, Slurm's own plugin and mpirun; use SUITE=trixie
# make lint           check formatting, and run clippy, shellcheck, flake8 and mypy
#
# SUITE          bookworm, trixie or forky
# SLURM_SOURCE   a Slurm source tree, in place of Debian's source package
# SLURM_VERSION  the version to build for, if it is not that tree's
# ONLY           run the cluster tests whose names contain one of these words
# STOCK=1        run the cluster tests against Slurm's own plugin
# THREADS        how many cluster tests run at once
# MODE           for bench: full, compare, thresholds, hierarchy, model or growth; for bench-scale: table or choice
# NODES, ROWS, SUBJECTS, SIZES, REPEATS, BENCH_FLAGS   narrow it; see /usr/bin/python3 -m bench --help

SUITE ?= bookworm
THREADS ?= 4
CARGO ?= cargo

target := $(abspath $(or $(CARGO_TARGET_DIR),target))
plugin := $(CURDIR)/target/plugin/$(SUITE)
slurm_source = $(if $(SLURM_SOURCE),'$(abspath $(SLURM_SOURCE))',"$$(scripts/slurm-source $(SUITE))")

# pmix-sys does not ask pkg-config. These are expanded late, once setup has installed it.
export PMIX_INCLUDE_DIR ?= $(shell pkg-config --variable=includedir pmix 2>/dev/null)
export PMIX_LIB_DIR ?= $(shell pkg-config --variable=libdir pmix 2>/dev/null)

.PHONY: plugin install deb demo test unit-test cluster-test lint setup setup-build setup-lint
.NOTPARALLEL:

plugin: $(if $(SLURM_SOURCE),setup-build,setup)
	@source=$(slurm_source) && \
		$(MAKE) --no-print-directory -C slurm-glue SLURM_SOURCE="$$source" OUT='$(plugin)'
	$(CARGO) build --release -p fenceline -p fenceline-server -p fenceline-cli
	@for file in libfenceline.so fenceline-server fenceline-topology fenceline fenceline-rank; do \
		new=$$(mktemp '$(plugin)/.new.XXXXXX') && \
		install '$(target)/release/'$$file "$$new" && mv "$$new" '$(plugin)/'$$file || exit; \
	done
	@ln -sf mpi_pmix_rs.so '$(plugin)/mpi_pmix.so'
	@echo 'The plugin is in $(plugin)'

# It builds nothing, so that sudo needs no Rust. PREFIX, LIBDIR and DESTDIR pass in the environment.
install:
	@packaging/install '$(plugin)'

deb: setup plugin
	@packaging/deb $(SUITE)

demo: setup plugin
	@scripts/demo $(SUITE) '$(plugin)'

test: unit-test cluster-test

unit-test: setup-build
	$(CARGO) test --workspace --exclude fenceline-cluster-tests

cluster-test: setup $(if $(STOCK),,plugin)
	TEST_SITE=cluster SUITE=$(SUITE) STOCK=$(STOCK) $(CARGO) test -p fenceline-cluster-tests --test cluster -- \
		--test-threads=$(THREADS) $(ONLY)

.PHONY: guest-test
guest-test: setup plugin
	@scripts/setup guest $(SUITE)
	TEST_SITE=guest SUITE=$(SUITE) $(CARGO) test \
		--config 'target."cfg(unix)".runner = ["$(CURDIR)/scripts/guest", "$(SUITE)"]' \
		-p fenceline-cluster-tests --test guest -- --test-threads=1 $(ONLY)

.PHONY: simulate planted-bugs fuzz
simulate: setup-build
	SEEDS=$(or $(SEEDS),0..1000000) $(CARGO) test --release -p fenceline --test sim -- --include-ignored random_steps a_million

planted-bugs: setup-build
	scripts/planted-bugs

fuzz: setup-build
	for target in wire server pmi; do \
		$(CARGO) +nightly fuzz run --sanitizer none $$target -- -max_total_time=300 -malloc_limit_mb=64 || exit; \
	done

.PHONY: features
features: setup plugin
	@scripts/features $(SUITE) '$(plugin)'

.PHONY: soak
soak: setup plugin
	@scripts/soak $(SUITE) '$(plugin)' '$(LAUNCHES)' '$(FENCES)' '$(SETS)'

.PHONY: bench bench-scale
bench: setup plugin
	@scripts/setup bench
	$(if $(filter model,$(MODE)),$(CARGO) build --release -p fenceline-scale)
	@/usr/bin/python3 -B -m bench --suite $(SUITE) $(if $(MODE),--mode $(MODE)) --nodes $(NODES) --rows $(ROWS) \
		--subjects $(SUBJECTS) --sizes $(SIZES) $(if $(REPEATS),--repeats $(REPEATS)) $(BENCH_FLAGS)

bench-scale: setup-build
	$(CARGO) run --release -p fenceline-scale -- $(or $(MODE),table) $(NODES)

lint: setup-lint
	$(CARGO) fmt --all --check
	$(CARGO) clippy --workspace --all-targets -- -D warnings
	shellcheck -x .ci/run debian/slurm-version bench/switches scripts/* $(addprefix packaging/,deb install rebuild-glue with-deb) tests/programs/*.sh
	/usr/bin/python3 -m flake8 bench tests
	/usr/bin/python3 -m mypy -p bench

setup:
	@scripts/setup $(SUITE)

setup-build:
	@scripts/setup build

setup-lint:
	@scripts/setup lint
