"""Markdown tables of a run."""

import math
import re
from collections.abc import Callable
from dataclasses import replace

from .results import Results, Series

# The modes in which each row has its own number of nodes.
FIXED_SHAPES = ["full", "mpich"]
TITLES = {
    "true": "`srun true`, ms",
    "true-added": "Added to `srun true`, ms",
    "true-cpu": "CPU of slurmstepd, its server and `true`, ms",
    "launch": "Whole launch, ms",
    "get": "Every rank gets from every rank, ms",
    "mpi": "Open MPI hello, 4 ranks a node, ms",
    "memory": "Resident memory a node, MiB",
    "private-memory": "Private memory a node, MiB",
    "wake-ups": "Idle node, wake-ups a second",
    "describe": "Starting a node of a step of 100,000 ranks, ms",
    "full-launch": "Launch of 4 nodes of 128, ms",
    "mpi-2x32": "Open MPI hello, 2 nodes of 32, ms",
    "mpi-1x128": "Open MPI hello, 1 node of 128, ms",
    "mpich-64x1": "MPICH hello, 64 nodes of one, ms",
    "mpich-2x32": "MPICH hello, 2 nodes of 32, ms",
    "rank-cpu-2k": "A rank's CPU in `PMIx_Init`, 2,048 ranks, ms",
    "rank-memory-2k": "A rank's private memory, 2,048 ranks, MiB",
    "rank-cpu-100k": "A rank's CPU in `PMIx_Init`, 100,000 ranks, ms",
    "rank-memory-100k": "A rank's private memory, 100,000 ranks, MiB",
    "daemon-cpu-38r": "CPU of slurmstepd and the server, 38 ranks, ms",
    "daemon-memory-38r": "Their memory, 38 ranks, MiB",
    "daemon-cpu-384r": "CPU of slurmstepd and the server, 384 ranks, ms",
    "daemon-memory-384r": "Their memory, 384 ranks, MiB",
}
SIZED_TITLES = {
    "fence": "Fence, {}, ms",
    "full-fence": "Fence, 4 nodes of 128, {}, ms",
    "crossing-packets": "Packets between switches, a fence with {}",
    "crossing-bytes": "Bytes between switches, a fence with {}",
}
WORKS = {
    "lookups": "1,000 waiting lookups",
    "unpublish": "1,000 names unpublished",
    "groups": "200 groups",
    "members": "100 fences over a list of 20 ranks",
    "deaths": "A rank dies on a tenth of the nodes",
}
COSTS = {
    "stepd-cpu": "ms of CPU in slurmstepd",
    "stepd-memory": "MiB more in slurmstepd",
    "server-cpu": "ms of CPU in the server",
    "server-memory": "MiB more in the server",
    "step-cpu": "ms of CPU for the whole step",
    "calls": "calls to the controller",
}


def title(row: str) -> str:
    work, _, cost = row.partition(":")
    if cost:
        return f"{WORKS[work]}: {COSTS[cost]}"
    if not (match := re.fullmatch(r"(.*)-(\d+)", row)):
        return TITLES[row]
    size = int(match[2])
    amount = f"{size} B" if size % 1024 else f"{size // 1024} KiB"
    return SIZED_TITLES[match[1]].format(f"{amount} a rank" if size else "no data")


def number(value: float) -> str:
    digits = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{min(digits, 2)}f}"


def fastest(candidates: list[Series]) -> Series | None:
    if not candidates:
        return None
    return min(candidates, key=lambda series: series.median() if series.samples else math.inf)


def pick(results: Results, row: str, nodes: int, subject: str) -> Series | None:
    """`stock` is the better of its tree and its ring."""
    names = [subject, "stock tree", "stock ring"] if subject == "stock" else [subject]
    found = [series for name in names if (series := results.find(row, nodes, name))]
    return fastest(found)


def with_added_time(results: Results) -> Results:
    added = []
    for series in results.series:
        none = results.find("true", series.nodes, "none")
        if series.row == "true" and series is not none and none and none.samples:
            samples = [sample - none.median() for sample in series.samples]
            added.append(replace(series, row="true-added", samples=samples))
    return replace(results, series=added + results.series)


def cell(series: Series | None) -> str:
    if not series:
        return ""
    if not series.samples:
        text = series.failures[0].partition(":")[0]
    elif len(series.samples) == 1:
        text = number(series.median())
    else:
        text = f"{number(series.median())} ({' to '.join(map(number, series.quartiles()))})"
    algorithm = series.subject.partition("stock ")[2]
    return text + (f", {algorithm}" if algorithm and series.samples else "")


def ratio(above: Series | None, below: Series | None, average: Callable[[Series], float] = Series.median) -> str:
    if above and below and above.samples and below.samples and min(average(above), average(below)) > 0:
        return f"{average(above) / average(below):.2f}×"
    return ""


def spread(above: Series | None, below: Series | None) -> str:
    """The ratio's range, from the two series' quartiles."""
    if not (above and below and len(above.samples) > 1 and below.samples and below.quartiles()[0] > 0):
        return ""
    (low_above, high_above), (low_below, high_below) = above.quartiles(), below.quartiles()
    return f" ({low_above / high_below:.2f} to {high_above / low_below:.2f})"


def markdown(results: Results) -> str:
    results = with_added_time(results)
    columns, ratios = {
        "full": (
            ["fenceline", "private", "stock", "mpirun", "none", "clients"],
            [("stock", "fenceline"), ("mpirun", "fenceline"), ("stock", "private")],
        ),
        "compare": (
            ["fenceline", "fast-links", "stock", "floor", "tcp-floor", "none", "mpirun"],
            [("stock", "fenceline"), ("stock", "fast-links"), ("fenceline", "floor"), ("fenceline", "tcp-floor")],
        ),
        "mpich": (["fenceline", "pmi2", "mpiexec", "none"], [("pmi2", "fenceline"), ("mpiexec", "fenceline")]),
        "thresholds": (["default", "tree", "ring", "bruck"], [("default", "best")]),
        "hierarchy": (
            ["yes", "no", *(f"{name} delayed" for name in ["yes", "no", "tree", "ring", "bruck"])],
            [("no", "yes"), ("no delayed", "yes delayed")],
        ),
        "growth": (["usual", "tenfold"], [("tenfold", "usual")]),
        "model": (["measured", "simulated"], [("simulated", "measured")]),
    }[results.mode]
    headings = ["Row", "Nodes", *columns, *(f"{above} / {below}" for above, below in ratios)]
    # A median leaves out a cost that comes once in many rounds.
    headings.append(f"{' / '.join(ratios[0])}, by means")
    table = [headings, ["---"] * len(headings)]
    for row in dict.fromkeys(series.row for series in results.series):
        for nodes in sorted({series.nodes for series in results.series if series.row == row}):
            found = {name: pick(results, row, nodes, name) for name in columns}
            timed = [series for name in columns[1:] if (series := found[name]) and series.samples]
            found["best"] = fastest(timed)
            cells = [cell(found[name]) for name in columns]
            cells += [ratio(found[above], found[below]) + spread(found[above], found[below]) for above, below in ratios]
            cells.append(ratio(found[ratios[0][0]], found[ratios[0][1]], Series.mean))
            table.append([title(row), str(nodes), *cells])
    if results.mode in FIXED_SHAPES:
        # Each row's title says how many of the cluster's nodes it uses.
        table = [[cells[0], *cells[2:]] for cells in table]
    lines = [f"Medians, with quartiles in brackets, on {results.suite}.", ""]
    lines += [f"| {' | '.join(cells)} |" for cells in table] + [""]
    lines += [f"- {name}: {value}" for name, value in results.about.items()]
    for series in results.series:
        if series.failures and series.row != "true-added":
            runs = f"{len(series.failures)} of its runs at {series.nodes} nodes"
            lines.append(f"- {title(series.row)}: {series.subject}, {runs}: `{series.failures[0].replace('`', '')}`")
    return "\n".join(lines) + "\n"
