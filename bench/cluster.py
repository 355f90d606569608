"""A throw-away cluster with the benchmark's programs, and timed commands on it."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
SOURCES = [
    "bench/programs/client.c",
    "bench/programs/cost.h",
    "bench/programs/floor.c",
    "bench/programs/growth.c",
    "bench/programs/star.h",
    "bench/programs/stock_model.c",
    "examples/hello.c",
    "include/fenceline.h",
    "tests/abi/large_step.c",
    "tests/abi/reader.c",
    "tests/programs/rank.h",
    "tests/programs/together.c",
    "tests/programs/ucx_close.h",
]
TIMED_OUT = (124, 137)
# Inside the cluster, so that entering it is not part of the time.
STOPWATCH = 'began=$EPOCHREALTIME; "$@" || exit; echo "wall $began $EPOCHREALTIME"'


class Failure(Exception):
    """A command that failed or hung."""


@dataclass
class Outcome:
    lines: list[str]
    failure: str | None

    def milliseconds(self) -> float:
        began, ended = self.lines[-1].split()[1:]
        return (float(ended) - float(began)) * 1e3


class Cluster:
    def __init__(self, suite: str, nodes: int) -> None:
        self.suite, self.nodes = suite, nodes
        self.environment = {
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "CLUSTER": f"{os.environ.get('CLUSTER') or 'bench'}-{os.getpid()}",
        }
        self.dir = Path(self.call("scripts/cluster", "dir"))
        self.work = self.dir / "work"
        self.job = ""
        self.serials = itertools.count()

    def call(self, script: str, *arguments: object, **variables: str) -> str:
        command = [str(REPOSITORY / script), *map(str, arguments)]
        done = subprocess.run(
            command, env=self.environment | variables, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        if done.returncode:
            raise Failure(f"{' '.join(command)}: {done.stdout}{done.stderr}")
        return done.stdout.strip()

    def shell(self, command: str) -> str:
        return self.call("scripts/cluster", "run", "timeout", 120, "sh", "-ec", command)

    def fresh_path(self, name: str) -> Path:
        return self.work / f"{name}.{next(self.serials)}"

    def program(self, name: str) -> str:
        """Compiles on first use, against the cluster's own libraries."""
        if not (self.work / name).exists():
            libraries = "-Wl,--as-needed $(pkg-config --cflags --libs pmix hwloc libevent_core)"
            pmix = f"gcc -O2 -D_GNU_SOURCE -I. {name}.c {libraries}"
            self.shell(f"{'mpicc -O2 -include cost.h hello.c' if name == 'hello' else pmix} -o {name}")
        return f"./{name}"

    def srun(self, mpi: str, nodes: int = 0, each: int = 1) -> list[str]:
        size = [f"-N{nodes or self.nodes}", f"-n{(nodes or self.nodes) * each}"]
        size += ["--overcommit", f"--ntasks-per-node={each}"] if each > 1 else []
        return ["srun", f"--jobid={self.job}", "--overlap", "--kill-on-bad-exit", f"--mpi={mpi}", *size]

    def start(self, command: list[str], limit: float, output: Path) -> subprocess.Popen[bytes]:
        bounded = ["run", "timeout", "--kill-after=3", f"{limit:.0f}", *command]
        with output.open("w") as stdout, output.with_name(output.name + ".err").open("w") as stderr:
            script = [str(REPOSITORY / "scripts/cluster"), *bounded]
            return subprocess.Popen(
                script, env=self.environment, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
            )

    def finish(self, process: subprocess.Popen[bytes], limit: float, output: Path) -> Outcome:
        """Returns once the nodes are quiet again."""
        code, failure = process.wait(), None
        if code in TIMED_OUT:
            failure = f"no end in {limit:.0f} s"
        elif code:
            complaints = output.with_name(output.name + ".err").read_text(errors="replace").splitlines()
            failure = f"failed: {complaints[0][:200] if complaints else f'exit code {code}'}"
        if failure or not self.settle(10):
            self.reset()
        return Outcome(output.read_text(errors="replace").splitlines(), failure)

    def run(self, command: list[str], limit: float, within: tuple[str, ...] = ()) -> Outcome:
        output = self.fresh_path("output")
        process = self.start([*within, "bash", "-c", STOPWATCH, "-", *command], limit, output)
        return self.finish(process, limit, output)

    def init(self, host: str) -> int:
        return int((self.dir / host / "init").read_text())

    def inits(self) -> list[int]:
        return [self.init(f"n{node}") for node in range(self.nodes)]

    def stepds(self) -> list[Path]:
        """slurmstepd detaches, so it is a child of its node's first process."""
        found = []
        for init in self.inits():
            for child in Path(f"/proc/{init}/task/{init}/children").read_text().split():
                with contextlib.suppress(OSError):
                    if Path(f"/proc/{child}/comm").read_text() == "slurmstepd\n":
                        found.append(Path(f"/proc/{child}"))
        return found

    def reaped_cpu(self) -> float:
        """The mean CPU time, in ms, that a node's ended slurmstepds and their tasks have used."""
        stats = [Path(f"/proc/{init}/stat").read_text().rpartition(")")[2].split() for init in self.inits()]
        ticks = sum(int(fields[13]) + int(fields[14]) for fields in stats)
        return ticks * 1e3 / os.sysconf("SC_CLK_TCK") / self.nodes

    def settle(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.stepds():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True

    def allocate(self) -> None:
        self.shell(f"salloc --quiet --no-shell -N{self.nodes} -n{self.nodes}")
        self.job = self.shell("squeue -h -t running -o %i").split()[-1]

    def reset(self) -> None:
        """Clears away what a failed run left, so that it does not slow the next."""
        self.shell(f"scancel --signal=KILL --quiet {self.job} || true")
        if not self.settle(5):
            for stepd in self.stepds():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(stepd.name), 9)
        self.shell("scancel --user=nobody")
        self.allocate()

    def fix_neighbours(self) -> None:
        """All namespaces share one ARP cache of about 1,024 learnt entries, and drop packets past that."""

        def ip(init: int, *arguments: str, batch: str = "") -> str:
            command = ["nsenter", "-t", str(init), "-n", "ip", *arguments]
            return subprocess.run(
                command, env=self.environment, input=batch, stdout=subprocess.PIPE, text=True, check=True
            ).stdout

        inits, entries = [self.init("head"), *self.inits()], []
        for init in inits:
            [link] = json.loads(ip(init, "-json", "address", "show", "eth0"))
            address = next(entry["local"] for entry in link["addr_info"] if entry["family"] == "inet")
            entries.append(f"neighbour replace {address} lladdr {link['address']} dev eth0 nud permanent\n")
        for init in inits:
            ip(init, "-batch", "-", batch="".join(entries))


@contextlib.contextmanager
def running(suite: str, nodes: int, switches: int = 0, width: int = 16, **variables: str) -> Iterator[Cluster]:
    """With `switches`, Slurm is told that node I is on switch I modulo that number. `variables` are set on all hosts."""
    cluster = Cluster(suite, nodes)
    cluster.environment |= variables
    # With fewer nodes than TreeWidth, stock's tree does not synchronise.
    conf = f"TreeWidth={min(nodes, width)}" + ("\nTopologyPlugin=topology/tree" if switches else "")
    try:
        with tempfile.TemporaryDirectory() as files:
            if switches:
                Path(files, "topology.conf").write_text(topology_conf(nodes, switches))
            root, plugin = cluster.call("scripts/suite-root", suite), REPOSITORY / "target/plugin" / suite
            cluster.call("scripts/cluster", "up", nodes, plugin, ROOT=root, SLURM_EXTRA=conf, CONF_FILES=files)
        for source in SOURCES:
            Path(shutil.copy(REPOSITORY / source, cluster.work)).chmod(0o644)
        # Until it is written back, the fresh copy of the plugin would count as dirty memory.
        os.sync()
        cluster.fix_neighbours()
        cluster.allocate()
        yield cluster
    finally:
        cluster.call("scripts/cluster", "down")


def topology_conf(nodes: int, switches: int) -> str:
    leaves = (
        f"SwitchName=s{switch} Nodes={','.join(f'n{node}' for node in range(switch, nodes, switches))}\n"
        for switch in range(switches)
    )
    return "".join(leaves) + f"SwitchName=top Switches=s[0-{switches - 1}]\n"
