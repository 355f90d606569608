"""What each mode runs on one cluster."""

import os
import re
import subprocess
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from . import full, growth, mpich
from .cluster import REPOSITORY, running
from .results import Results, progress
from .rows import FLOOR, MPIRUN, NONE, TCP_FLOOR, Rows, Subject, fence_plan

FENCE_SIZES = [0, 1 << 10, 64 << 10]
ROWS = ["true", "launch", *(f"fence-{size}" for size in FENCE_SIZES), "get", "mpi", "idle", "describe"]
FULL_ROWS = ["launch", "mpi", "fence", "rank", "daemon"]
# Larger clusters run each row once, and leave out the idle step.
MOST_NODES_TO_REPEAT = 64
MOST_MPI_NODES = 16
VERSIONS = "dpkg-query -W -f '${Package} ${source:Upstream-Version}, ' slurmd libpmix-dev openmpi-bin"


def fenceline(options: Namespace, name: str = "fenceline", *variables: str) -> Subject:
    return Subject(name, "pmix_rs", (*options.env, *variables))


def each_algorithm(options: Namespace) -> list[Subject]:
    return [fenceline(options, name, f"SLURM_PMIX_FENCE={name}") for name in ["tree", "ring", "bruck"]]


@contextmanager
def prepared(options: Namespace, results: Results, nodes: int, switches: int = 0) -> Iterator[Rows]:
    progress(f"starting {nodes} nodes")
    with running(options.suite, nodes, switches) as cluster:
        results.about["Software"] = cluster.shell(VERSIONS).rstrip(",")
        rows = Rows(cluster, results, options.limit)
        # Fills the page cache, and Fenceline's cache of the topology.
        rows.launch(fenceline(options), ["true"])
        yield rows


def line_ups(subjects: list[Subject], repeats: int) -> Iterator[list[Subject]]:
    """Each repeat starts with another subject, so that none always follows the same one."""
    for repeat in range(repeats):
        first = repeat % max(1, len(subjects))
        yield subjects[first:] + subjects[:first]


def stock_subjects(rows: Rows) -> tuple[list[Subject], list[Subject]]:
    """Stock as it comes, and with each algorithm forced. Both are empty where it is not packaged."""
    plugins = re.findall(r"pmix_v\d+", rows.cluster.shell("srun --mpi=list 2>&1"))[:1]
    forced = [
        Subject(f"stock {algorithm}", plugin, (f"SLURM_PMIX_FENCE={algorithm}",))
        for plugin in plugins
        for algorithm in ["tree", "ring"]
    ]
    return [Subject("stock", plugin) for plugin in plugins], forced


def chosen(options: Namespace, subjects: list[Subject]) -> list[Subject]:
    return [s for s in subjects if not options.subjects or s.name.split()[0] in options.subjects]


def take_turns(
    options: Namespace, row: str, work: Callable[[Subject], object], subjects: list[Subject], times: int
) -> None:
    for line_up in line_ups(chosen(options, subjects), times if row in options.rows else 0):
        for subject in line_up:
            work(subject)


def full_nodes(options: Namespace, results: Results, nodes: int) -> None:
    progress(f"starting {nodes} nodes")
    variables = {"CPUS": str(full.CPUS), "HWLOC_SYNTHETIC": full.TOPOLOGY}
    with running(options.suite, nodes, 0, full.LAUNCH[0], **variables) as cluster:
        results.about["Software"] = cluster.shell(VERSIONS).rstrip(",")
        results.about["Each node's topology"] = full.TOPOLOGY
        rows = full.FullRows(cluster, results, options.limit)
        ours = [fenceline(options), fenceline(options, "private", "SLURM_PMIX_STORE=private")]
        stock, forced = stock_subjects(rows)
        rows.launch(ours[0], ["true"])
        measure = partial(take_turns, options)
        measure("launch", rows.full_launch, [*ours, *forced, NONE], options.repeats)
        measure("mpi", rows.full_mpi, [*ours, *stock, MPIRUN, NONE], options.repeats)
        for line_up in line_ups(chosen(options, [*ours, *forced]), options.repeats if "fence" in options.rows else 0):
            rows.full_fences(line_up)
        # Each sample is the median of 2,048 ranks, so fewer jobs do.
        measure("rank", rows.rank_cost, [*ours, *stock], min(options.repeats, 3))
        measure("daemon", rows.daemon_cost, [*ours, *stock, NONE], options.repeats)


def with_mpich(options: Namespace, results: Results, nodes: int) -> None:
    progress(f"starting {nodes} nodes")
    with running(options.suite, nodes, CPUS=str(mpich.CPUS)) as cluster:
        results.about["Software"] = cluster.shell(f"{VERSIONS} mpich").rstrip(",")
        rows = Rows(cluster, results, options.limit)
        rows.launch(fenceline(options), ["true"])
        mpich.build(rows)
        subjects = [fenceline(options), mpich.PMI2, mpich.MPIEXEC, NONE]
        take_turns(options, "mpi", partial(mpich.hello, rows), subjects, options.repeats)


def compare(options: Namespace, results: Results, nodes: int) -> None:
    once = nodes > MOST_NODES_TO_REPEAT
    repeats = 1 if once else options.repeats
    with prepared(options, results, nodes) as rows:
        ours, (stock, forced) = fenceline(options), stock_subjects(rows)
        measure = partial(take_turns, options)

        # This row is a small difference of two large times, so its quick subjects run more often.
        for _ in range(repeats):
            measure("true", rows.true, [NONE, ours, FLOOR, *stock], 1)
            measure("true", rows.true, [ours, FLOOR, NONE], 0 if once else 2)
        measure("launch", rows.whole_launch, [ours, *forced, FLOOR], repeats)
        if plan := fence_plan(nodes, [size for size in FENCE_SIZES if f"fence-{size}" in options.rows]):
            # The cluster's links are copies in memory, and the default speed is that of a wire.
            fast = fenceline(options, "fast-links", "SLURM_PMIX_LINK_SPEED=100")
            for line_up in line_ups(chosen(options, [ours, fast, *forced, FLOOR, TCP_FLOOR]), repeats):
                rows.fences(line_up, plan)
        measure("get", rows.get, [ours, *stock, FLOOR], repeats)
        measure("mpi", rows.mpi, [ours, *stock, *forced, MPIRUN], repeats if nodes <= MOST_MPI_NODES else 0)
        measure("idle", rows.idle, [NONE, ours, *stock], 0 if once else 1)
        measure("describe", rows.large_step, [ours], repeats if nodes == options.nodes[0] else 0)


def thresholds(options: Namespace, results: Results, nodes: int) -> None:
    subjects = [fenceline(options, "default"), *each_algorithm(options)]
    sizes = options.sizes or [256, *(kib << 10 for kib in [1, 4, 16, 32, 64, 256, 1024])]
    plan = fence_plan(nodes, sizes)
    with prepared(options, results, nodes) as rows:
        # A job for each size, so that none meets servers that a smaller size has swollen.
        for size, rounds in plan.items():
            for line_up in line_ups(subjects, options.repeats):
                rows.fences(line_up, {size: min(rounds, 10)})


def hierarchy(options: Namespace, results: Results, nodes: int) -> None:
    switches = max(2, min(options.switches, nodes // 2))
    results.about["Switches"] = f"up to {options.switches}, with interleaved nodes; delayed by {options.delay} ms"
    subjects = [fenceline(options, word, f"SLURM_PMIX_HIERARCHY={word}") for word in ["yes", "no"]]
    sizes = options.sizes or [0, 1 << 10, 16 << 10, 128 << 10]
    plan = {size: min(rounds, 8) for size, rounds in fence_plan(nodes, sizes).items()}
    with prepared(options, results, nodes, switches) as rows:
        call = partial(rows.cluster.call, "bench/switches")

        def crossings(subject: Subject, size: int, rounds: int) -> list[int]:
            """Packets and bytes of a whole job; empty if it fails."""
            call("count", nodes, switches)
            program = [rows.cluster.program("client"), "fence", "GATE", f"{size}:{rounds}"]
            if failure := rows.launch(subject, program).failure:
                rows.add(f"crossing-bytes-{size}", subject, [], failure)
                return []
            counts = [map(int, line.split()) for line in call("read", nodes).splitlines()]
            return [sum(column) for column in zip(*counts)]

        for size, rounds in plan.items():
            for subject in subjects:
                # The difference of two jobs leaves out their start and end.
                jobs = zip(["packets", "bytes"], crossings(subject, size, 1), crossings(subject, size, 1 + rounds))
                for unit, short, long in jobs:
                    rows.add(f"crossing-{unit}-{size}", subject, [(long - short) / rounds])
        for line_up in line_ups(subjects, options.repeats):
            rows.fences(line_up, plan)
        call("delay", nodes, switches, options.delay)
        for line_up in line_ups(subjects + each_algorithm(options), options.repeats):
            rows.fences(line_up, plan, " delayed")


def model(options: Namespace, results: Results, nodes: int) -> None:
    """Predicts the last comparison's fences from its floor, which stands for libpmix's share."""
    measured = Results.load(options.output / f"compare-{options.suite}.json")
    program = REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target") / "release/fenceline-scale"
    for size in FENCE_SIZES:
        floor, ours = (measured.find(f"fence-{size}", nodes, name) for name in ["floor", "fenceline"])
        if floor and floor.samples and ours and ours.samples:
            command = [str(program), "predict", str(nodes), str(size), str(floor.median())]
            results.add(ours.row, nodes, "measured", ours.samples)
            results.add(ours.row, nodes, "simulated", [float(subprocess.check_output(command))])


def tenfold(options: Namespace, results: Results, nodes: int) -> None:
    with prepared(options, results, nodes) as rows:
        for _ in range(options.repeats):
            growth.measure(rows)


MODES = {
    "full": full_nodes,
    "mpich": with_mpich,
    "compare": compare,
    "thresholds": thresholds,
    "hierarchy": hierarchy,
    "model": model,
    "growth": tenfold,
}
