"""The rows for nodes that are full of ranks."""

import contextlib
import ctypes
import os
import statistics
from pathlib import Path

from . import turns
from .cluster import Outcome
from .rows import MPIRUN, NONE, Rows, Subject, total, with_server

NODES = 16
CPUS = 512
TOPOLOGY = "pack:2 numa:4 l3:2 l2:8 l1d:1 core:1 pu:2"
# The nodes, and the ranks on each, of every row.
LAUNCH = (4, 128)
MPI_SHAPES = [(2, 32), (1, 128)]
RANK_COST = (NODES, 128)
DAEMON_SHAPES = [(1, 38), (1, 384)]
FENCE_PLAN = {0: 20, 1 << 10: 10}
LIMIT = 120
CLIENTS = Subject("clients", "none")
CORES = len(os.sched_getaffinity(0))


def numbers(outcome: Outcome, word: str, place: int = 1) -> list[float]:
    return [float(line.split()[place]) for line in outcome.lines if line.startswith(f"{word} ")]


def cpu_milliseconds(process: Path) -> float:
    """The process's own clock, which counts the threads that have ended too."""
    libc, clock, used = ctypes.CDLL(None), ctypes.c_int(), (ctypes.c_long * 2)()
    if libc.clock_getcpuclockid(int(process.name), ctypes.byref(clock)) or libc.clock_gettime(clock, used):
        raise ProcessLookupError(process)
    return float(used[0] * 1e3 + used[1] / 1e6)


class FullRows(Rows):
    def shaped(self, subject: Subject, shape: tuple[int, int], program: list[str]) -> list[str]:
        return ["env", *subject.variables, *self.cluster.srun(subject.mpi, *shape), *program]

    def timed(self, row: str, subject: Subject, outcome: Outcome) -> None:
        """The ranks' own CPU under Fenceline, spread over the cores, is a floor for the time."""
        self.add_wall_time(row, subject, outcome)
        if subject.name == "fenceline" and not outcome.failure:
            self.add(row, CLIENTS, [sum(numbers(outcome, "cpu")) / CORES])

    def full_launch(self, subject: Subject) -> None:
        program = ["true"] if subject == NONE else [self.cluster.program("client"), "launch", "256"]
        command = ["env", "REPORT_CPU=1", *self.shaped(subject, LAUNCH, program)]
        self.timed("full-launch", subject, self.cluster.run(command, LIMIT))

    def full_mpi(self, subject: Subject) -> None:
        for nodes, each in MPI_SHAPES:
            allocation = ("salloc", "--quiet", f"-N{nodes}", f"--ntasks-per-node={each}")
            launcher = ["srun", f"--mpi={subject.mpi}"]
            if subject == MPIRUN:
                launcher = ["mpirun", "--bind-to", "none", "-x", "REPORT_CPU"]
            program = "true" if subject == NONE else self.cluster.program("hello")
            # Ranks that spin would measure the scheduler, since they far outnumber the cores.
            variables = ["REPORT_CPU=1", "OMPI_MCA_mpi_yield_when_idle=1", *subject.variables]
            outcome = self.cluster.run(["env", *variables, *launcher, program], LIMIT, allocation)
            greetings = sum(f" of {nodes * each} on " in line for line in outcome.lines)
            if subject != NONE and not outcome.failure and greetings != nodes * each:
                outcome.failure = f"failed: the job did not have {nodes * each} ranks"
            self.timed(f"mpi-{nodes}x{each}", subject, outcome)

    def full_fences(self, subjects: list[Subject]) -> None:
        plan = [f"{size}:{rounds}" for size, rounds in FENCE_PLAN.items()]
        program = [self.cluster.program("client"), "fence"]
        commands = [self.shaped(s, LAUNCH, [*program, str(self.cluster.fresh_path("gate")), *plan]) for s in subjects]
        for subject, outcome in zip(subjects, turns.run(self.cluster, commands, LIMIT)):
            for size in FENCE_PLAN:
                times, cpus = (numbers(outcome, f"{word} fence-{size}", 2) for word in ["sample", "ranks-cpu"])
                self.add(f"full-fence-{size}", subject, [] if outcome.failure else times, outcome.failure)
                if subject.name == "fenceline" and not outcome.failure:
                    self.add(f"full-fence-{size}", CLIENTS, [cpu / CORES for cpu in cpus])

    def add_rank_cost(self, size: str, subject: Subject, outcome: Outcome) -> None:
        for place, cost in enumerate(["cpu", "memory"], 1):
            samples = [] if outcome.failure else [statistics.median(numbers(outcome, "init", place))]
            self.add(f"rank-{cost}-{size}", subject, samples, outcome.failure)

    def rank_cost(self, subject: Subject) -> None:
        """Stock has no C ABI, so at 100,000 ranks a small host that describes the step as stock does stands in."""
        # The large step has another working directory.
        client = str(self.cluster.work / self.cluster.program("client"))
        outcome = self.cluster.run(self.shaped(subject, RANK_COST, [client, "init"]), LIMIT)
        self.add_rank_cost("2k", subject, outcome)
        if subject.mpi == "pmix_rs":
            host = self.large_host()
        else:
            host = [self.cluster.program("stock_model"), "1000", "100", self.fresh_directory("store")]
        command = ["env", *subject.variables, *host, client, "init", "alone"]
        self.add_rank_cost("100k", subject, self.cluster.run(command, LIMIT))

    def daemon_cost(self, subject: Subject) -> None:
        """Up to the end of a first fence. Memory is all that the two have written, with what ranks share of it."""
        for shape in DAEMON_SHAPES:
            samples: dict[str, list[float]] = {}
            with self.idle_step(subject, lambda program: self.shaped(subject, shape, program), shape[1], LIMIT) as step:
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    processes = [process for stepd in self.cluster.stepds() for process in with_server(stepd)]
                    dirty = (total(process / "smaps_rollup", "(?:Private|Shared)_Dirty") for process in processes)
                    samples = {"cpu": [sum(map(cpu_milliseconds, processes))], "memory": [sum(dirty) / 1024]}
            for cost in ["cpu", "memory"]:
                self.add(f"daemon-{cost}-{shape[1]}r", subject, [] if step.failure else samples[cost], step.failure)
