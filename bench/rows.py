"""How each row is measured, for one subject on a running cluster."""

import contextlib
import fcntl
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import turns
from .cluster import Cluster, Failure, Outcome
from .results import Results

# A server that leaves the storing to libpmix grows by every reply. Each holds a few copies of the current one.
GROWTH_FOR_A_SIZE = 1 << 30
LARGEST_ROUND = 5 << 29
COPIES_OF_A_REPLY = 3
MEMORY_FOR_TURNS = 10 << 30
# A virtual machine's host may be this slow to supply pages that a job touches first.
FRESH_BYTES_A_SECOND = 100 << 20
IDLE_SECONDS = 2
RANKS_ON_AN_MPI_NODE = 4


@dataclass(frozen=True)
class Subject:
    name: str
    mpi: str
    variables: tuple[str, ...] = ()


NONE = Subject("none", "none")
FLOOR = Subject("floor", "none")
TCP_FLOOR = Subject("tcp-floor", "none")
MPIRUN = Subject("mpirun", "none")


def fence_plan(nodes: int, sizes: list[int]) -> dict[int, int]:
    """The rounds for each size that fits in memory."""
    most = 5 if nodes > 64 else 40
    fitting = [size for size in sizes if nodes * nodes * size <= LARGEST_ROUND]
    return {size: max(1, min(most, GROWTH_FOR_A_SIZE // (nodes * nodes * size or 1))) for size in fitting}


class Rows:
    def __init__(self, cluster: Cluster, results: Results, limit: float | None) -> None:
        self.cluster, self.results = cluster, results
        self.limit = limit or 20 + cluster.nodes / 8
        self.recordings: dict[str, str] = {}

    def add(self, row: str, subject: Subject, samples: list[float], failure: str | None = None) -> None:
        self.results.add(row, self.cluster.nodes, subject.name, samples, failure)

    def add_wall_time(self, row: str, subject: Subject, outcome: Outcome) -> None:
        self.add(row, subject, [] if outcome.failure else [outcome.milliseconds()], outcome.failure)

    def add_samples(self, row: str, rounds: int, subject: Subject, outcome: Outcome) -> None:
        """A job that fails keeps the rows that it had finished and checked."""
        lines = [line.split() for line in outcome.lines if line.startswith("sample ")]
        samples = [float(value) for _, name, value in lines if name == row]
        if outcome.failure and (len(samples) < rounds or lines[-1][1] == row):
            self.add(row, subject, [], outcome.failure)
        else:
            self.add(row, subject, samples)

    def command(self, subject: Subject, program: list[str]) -> list[str]:
        """The word GATE in `program` stands for a new file."""
        words = [str(self.cluster.fresh_path("gate")) if word == "GATE" else word for word in program]
        return ["env", *subject.variables, *self.cluster.srun(subject.mpi), *words]

    def hosted(self, subject: Subject, program: list[str], extra_seconds: float = 0) -> list[str]:
        """The command, under a floor's own host if the subject is one. It may run a job to record replies."""
        if subject not in (FLOOR, TCP_FLOOR):
            return self.command(subject, program)
        floor, key = self.cluster.program("floor"), " ".join(program)
        if not (self.cluster.work / "topology.xml").exists():
            self.cluster.shell(f"{floor} topology topology.xml")
        if subject == TCP_FLOOR:
            return self.command(subject, [floor, "link", "topology.xml", ".", *program])
        if key not in self.recordings:
            directory = self.fresh_directory("replies")
            recorder = self.command(subject, [floor, "record", "topology.xml", directory, *program])
            limit = 2 * self.limit + extra_seconds
            if program != ["true"] and (failure := self.cluster.run(recorder, limit).failure):
                raise Failure(f"recording the floor's replies: {failure}")
            self.recordings[key] = directory
        return self.command(subject, [floor, "replay", "topology.xml", self.recordings[key], *program])

    def launch(self, subject: Subject, program: list[str], extra_seconds: float = 0) -> Outcome:
        return self.cluster.run(self.hosted(subject, program, extra_seconds), self.limit + extra_seconds)

    def true(self, subject: Subject) -> None:
        before = self.cluster.reaped_cpu()
        outcome = self.launch(subject, ["true"])
        self.add_wall_time("true", subject, outcome)
        if not outcome.failure:
            self.add("true-cpu", subject, [self.cluster.reaped_cpu() - before])

    def whole_launch(self, subject: Subject) -> None:
        program = [self.cluster.program("client"), "launch", "1024"]
        self.add_wall_time("launch", subject, self.launch(subject, program))

    def fences(self, subjects: list[Subject], plan: dict[int, int], suffix: str = "") -> None:
        """The subjects take turns within their jobs, if memory holds them all."""
        program = [self.cluster.program("client"), "fence", "GATE", *(f"{size}:{plan[size]}" for size in plan)]
        memory = self.cluster.nodes**2 * sum(size * (rounds + COPIES_OF_A_REPLY) for size, rounds in plan.items())
        extra_seconds = memory / FRESH_BYTES_A_SECOND
        if memory * len(subjects) <= MEMORY_FOR_TURNS:
            commands = [self.hosted(subject, program, extra_seconds) for subject in subjects]
            outcomes = turns.run(self.cluster, commands, self.limit + extra_seconds)
        elif len(plan) > 1:
            largest = max(plan)
            self.fences(subjects, {size: plan[size] for size in plan if size != largest}, suffix)
            return self.fences(subjects, {largest: plan[largest]}, suffix)
        else:
            outcomes = [self.launch(subject, program, extra_seconds) for subject in subjects]
        for subject, outcome in zip(subjects, outcomes):
            for size, rounds in plan.items():
                self.add_samples(f"fence-{size}", rounds, Subject(subject.name + suffix, subject.mpi), outcome)

    def get(self, subject: Subject) -> None:
        self.add_samples("get", 1, subject, self.launch(subject, [self.cluster.program("client"), "get", "GATE"]))

    def mpi(self, subject: Subject) -> None:
        ranks = self.cluster.nodes * RANKS_ON_AN_MPI_NODE
        allocation = ("salloc", "--quiet", f"-N{self.cluster.nodes}", f"--ntasks-per-node={RANKS_ON_AN_MPI_NODE}")
        launcher = ["mpirun", "--bind-to", "none"] if subject == MPIRUN else ["srun", f"--mpi={subject.mpi}"]
        # Ranks that spin would measure the scheduler, since they far outnumber the cores.
        command = ["env", "OMPI_MCA_mpi_yield_when_idle=1", *subject.variables, *launcher]
        outcome = self.cluster.run([*command, self.cluster.program("hello")], 2 * self.limit, allocation)
        if not outcome.failure and sum(f" of {ranks} on " in line for line in outcome.lines) != ranks:
            outcome.failure = f"failed: the job did not have {ranks} ranks"
        self.add_wall_time("mpi", subject, outcome)

    @contextlib.contextmanager
    def idle_step(
        self, subject: Subject, launcher: Callable[[list[str]], list[str]], ranks: int, limit: float
    ) -> Iterator[Outcome]:
        """A step whose ranks wait, after one fence, until the block ends. Only then is its failure known."""
        cluster, outcome = self.cluster, Outcome([], None)
        lock, output = cluster.fresh_path("lock"), cluster.fresh_path("output")
        waiter = ["sh", "-c", 'echo idle; exec flock --shared "$0" true']
        program = waiter if subject == NONE else [cluster.program("client"), "idle"]
        with lock.open("w") as held:
            lock.chmod(0o644)
            fcntl.flock(held, fcntl.LOCK_EX)
            process = cluster.start(launcher([*program, str(lock)]), limit, output)
            while process.poll() is None and output.read_text().count("idle") < ranks:
                time.sleep(0.05)
            yield outcome
        outcome.failure = cluster.finish(process, limit, output).failure

    def idle(self, subject: Subject) -> None:
        samples: dict[str, list[float]] = {}
        launcher = partial(self.command, subject)
        with self.idle_step(subject, launcher, self.cluster.nodes, self.limit + 2 * IDLE_SECONDS) as step:
            # A step that dies meanwhile is reported below.
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                samples = watch(self.cluster.stepds())
        for row in ["memory", "private-memory", "wake-ups"]:
            self.add(row, subject, [] if step.failure else samples[row], step.failure)

    def fresh_directory(self, name: str) -> str:
        directory = self.cluster.fresh_path(name)
        self.cluster.shell(f"mkdir {directory.name}")
        return str(directory)

    def large_host(self) -> list[str]:
        """Runs the program that follows as the last of 100,000 ranks, through the C ABI."""
        library = str(self.cluster.dir / "plugin/libfenceline.so")
        return [self.cluster.program("large_step"), library, self.fresh_directory("spool")]

    def large_step(self, subject: Subject) -> None:
        outcome = self.cluster.run([*self.large_host(), self.cluster.program("reader")], self.limit)
        times = [float(line.split()[1]) for line in outcome.lines if line.startswith("start ")]
        self.results.add("describe", 1, subject.name, [] if outcome.failure else times, outcome.failure)


def total(file: Path, field: str) -> int:
    return sum(map(int, re.findall(rf"^{field}:\s*(\d+)", file.read_text(), re.MULTILINE)))


def with_server(stepd: Path) -> list[Path]:
    """Fenceline's server is a child of slurmstepd. The kernel keeps 15 letters of its name."""
    children = [Path("/proc", child) for file in stepd.glob("task/*/children") for child in file.read_text().split()]
    return [stepd, *(child for child in children if (child / "comm").read_text() == "fenceline-serve\n")]


def watch(stepds: list[Path]) -> dict[str, list[float]]:
    nodes = [with_server(stepd) for stepd in stepds]

    def totals(files: str, field: str) -> list[int]:
        return [sum(total(file, field) for process in node for file in process.glob(files)) for node in nodes]

    # The server is probed for a second after its last work.
    time.sleep(2)
    before = totals("task/*/status", "voluntary_ctxt_switches")
    time.sleep(IDLE_SECONDS)
    after = totals("task/*/status", "voluntary_ctxt_switches")
    return {
        "wake-ups": [max(0, now - then) / IDLE_SECONDS for now, then in zip(after, before)],
        "memory": [kib / 1024 for kib in totals("smaps_rollup", "Rss")],
        "private-memory": [kib / 1024 for kib in totals("smaps_rollup", "Private_Dirty")],
    }
