"""Measures Fenceline on throw-away clusters. `make bench` builds what it needs and runs it."""

import argparse
import signal
import sys
from pathlib import Path

from . import full, mpich, plots, tables
from .cluster import REPOSITORY, Failure
from .modes import FULL_ROWS, MODES, ROWS
from .results import Results, machine, progress

DEFAULT_NODES = {
    "full": [full.NODES],
    "mpich": [mpich.NODES],
    "compare": [4, 16, 64, 200],
    "thresholds": [4, 16, 64],
    "hierarchy": [16, 64],
    "growth": [20],
}
STOCK_AND_PEERS = ["stock", "floor", "tcp-floor", "none", "mpirun", "pmi2", "mpiexec"]


def at_least(least: int, text: str) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    add = parser.add_argument
    add("--mode", choices=MODES, help="full, or compare if --nodes is given")
    add("--suite", choices=["bookworm", "trixie", "forky"], default="bookworm")
    add("--nodes", nargs="*", type=lambda text: at_least(4, text), help="one cluster for each count")
    add("--rows", nargs="*", choices=sorted({*ROWS, *FULL_ROWS}), help="full, compare: the rows to run")
    ours = ["fenceline", "private", "fast-links"]
    add("--subjects", nargs="*", choices=[*ours, *STOCK_AND_PEERS], help="full, compare: whom to run")
    add("--sizes", nargs="*", type=lambda text: at_least(0, text), help="thresholds, hierarchy: bytes a rank")
    add("--repeats", type=lambda text: at_least(1, text), help="jobs for each subject and row")
    add("--limit", type=lambda text: at_least(1, text), help="seconds before a job counts as hung")
    add("--env", nargs="*", default=[], metavar="NAME=VALUE", help="variables for Fenceline's jobs")
    add("--switches", type=lambda text: at_least(2, text), default=4, help="hierarchy: how many")
    add("--delay", type=lambda text: at_least(2, text), default=10, help="hierarchy: ms between switches")
    add("--output", type=Path, default=REPOSITORY / "target/bench", help="a directory for JSON, tables and plots")
    add("--redraw", action="store_true", help="make the table and the plot from the last run's JSON")
    options = parser.parse_args()
    if not all(name and equals for name, equals, _ in (word.partition("=") for word in options.env)):
        parser.error("--env takes NAME=VALUE")
    options.mode = options.mode or ("compare" if options.nodes else "full")
    options.repeats = options.repeats or {"thresholds": 4, "full": 5}.get(options.mode, 3)
    if options.mode in tables.FIXED_SHAPES and options.nodes:
        parser.error(f"each row of --mode {options.mode} has its own nodes")
    options.nodes = options.nodes or DEFAULT_NODES.get(options.mode, DEFAULT_NODES["compare"])
    rows = FULL_ROWS if options.mode == "full" else ROWS
    options.rows = [row for row in rows if not options.rows or {row, row.partition("-")[0]} & {*options.rows}]
    if not options.rows:
        parser.error(f"the rows of --mode {options.mode} are {' '.join(rows)}")
    return options


def main() -> int:
    options = parse()
    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / f"{options.mode}-{options.suite}.json"
    if options.redraw:
        results = Results.load(path)
    else:
        results = Results(options.mode, options.suite, machine())
        if options.env:
            results.about["Fenceline's variables"] = " ".join(options.env)
        try:
            for nodes in options.nodes:
                MODES[options.mode](options, results, nodes)
        finally:
            results.save(path)
    table = tables.markdown(results)
    print(table)
    path.with_suffix(".md").write_text(table)
    if results.mode not in tables.FIXED_SHAPES:
        plots.draw(results, path.with_suffix(".svg"))
    progress(f"wrote {path.with_suffix('')}.*")
    # Others' failures are findings; ours are faults.
    return any(series.failures and series.subject.split()[0] not in STOCK_AND_PEERS for series in results.series)


if __name__ == "__main__":
    # Unwinding takes the cluster down.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(int(main()))
    except (Failure, OSError) as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
