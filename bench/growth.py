"""What some work costs at its usual size and at ten times that."""

import contextlib
import fcntl
import re
import time

from .cluster import Cluster
from .rows import Rows, Subject, total, with_server

NODES_AT_WORK = 4
# For each work: the count, and the ranks, at the usual size and at ten times it.
WORKS = {
    "lookups": [(1000, 4), (10_000, 4)],
    "unpublish": [(1000, 4), (10_000, 4)],
    "groups": [(200, 4), (2000, 4)],
    "members": [(100, 20), (100, 200)],
}
SIZES = [Subject("usual", "pmix_rs"), Subject("tenfold", "pmix_rs")]
CALLS = "REQUEST_(?:JOB_STEP_INFO|JOB_INFO_SINGLE|CANCEL_JOB_STEP)"
LIMIT = 240


def srun(cluster: Cluster, nodes: int, ranks: int) -> list[str]:
    return ["srun", f"--jobid={cluster.job}", "--overlap", "--overcommit", "--mpi=pmix_rs", f"-N{nodes}", f"-n{ranks}"]


def usage(cluster: Cluster) -> dict[str, float]:
    """Sums over the nodes: CPU in ms, and the peak of memory since the last call, in MiB."""
    found = {}
    for who, processes in zip(["stepd", "server"], zip(*map(with_server, cluster.stepds()))):
        threads = [file for process in processes for file in process.glob("task/*/schedstat")]
        found[f"{who}-cpu"] = sum(int(file.read_text().split()[0]) for file in threads) / 1e6
        found[f"{who}-memory"] = sum(total(process / "status", "VmHWM") for process in processes) / 1024
        for process in processes:
            (process / "clear_refs").write_text("5")
    return found


def measure_work(rows: Rows, work: str, size: Subject, count: int, ranks: int) -> None:
    cluster, samples = rows.cluster, []
    locks, output = [cluster.fresh_path("lock") for _ in range(2)], cluster.fresh_path("output")
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(lock.open("w")) for lock in locks]
        for lock, file in zip(locks, held):
            lock.chmod(0o644)
            fcntl.flock(file, fcntl.LOCK_EX)
        program = [cluster.program("growth"), work, str(count), *map(str, locks)]
        process = cluster.start([*srun(cluster, NODES_AT_WORK, ranks), *program], LIMIT, output)
        for word, file in zip(["ready", "done"], held):
            while process.poll() is None and output.read_text().count(word) < ranks:
                time.sleep(0.05)
            if process.poll() is None:
                # The first call only forgets the peak of the start.
                samples += [usage(cluster) for _ in range(2 if word == "ready" else 1)]
            file.close()
    failure = cluster.finish(process, LIMIT, output).failure
    for name in ["stepd-cpu", "stepd-memory", "server-cpu", "server-memory"]:
        rows.add(f"{work}:{name}", size, [] if failure else [samples[2][name] - samples[1][name]], failure)


def measure_deaths(rows: Rows, size: Subject, nodes: int) -> None:
    """A rank dies on each of that many nodes."""
    cluster = rows.cluster
    program = [cluster.program("together"), "11"]
    cluster.call("scripts/cluster", "on", "head", "sdiag", "--reset")
    before = cluster.reaped_cpu()
    outcome = cluster.run(["sh", "-c", '"$@"; [ $? = 139 ]', "-", *srun(cluster, nodes, nodes), *program], LIMIT)
    cpu = (cluster.reaped_cpu() - before) * cluster.nodes
    by_type = cluster.shell("sdiag").partition("by user")[0]
    calls = sum(map(int, re.findall(rf"{CALLS} .*? count:(\d+)", by_type)))
    for name, value in [("step-cpu", cpu), ("calls", calls)]:
        rows.add(f"deaths:{name}", size, [] if outcome.failure else [value], outcome.failure)


def measure(rows: Rows) -> None:
    for work, amounts in WORKS.items():
        for size, (count, ranks) in zip(SIZES, amounts):
            measure_work(rows, work, size, count, ranks)
    for size, nodes in zip(SIZES, [max(1, rows.cluster.nodes // 10), rows.cluster.nodes]):
        measure_deaths(rows, size, nodes)
