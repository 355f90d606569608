"""The samples of one run, kept as JSON."""

import json
import os
import platform
import re
import statistics
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

STARTED = time.monotonic()


def progress(text: str) -> None:
    print(f"[{time.monotonic() - STARTED:4.0f} s] {text}", file=sys.stderr, flush=True)


@dataclass
class Series:
    row: str
    nodes: int
    subject: str
    samples: list[float] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def median(self) -> float:
        return statistics.median(self.samples)

    def mean(self) -> float:
        return statistics.fmean(self.samples)

    def quartiles(self) -> tuple[float, float]:
        if len(self.samples) < 2:
            return self.median(), self.median()
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return low, high


@dataclass
class Results:
    mode: str
    suite: str
    about: dict[str, str]
    series: list[Series] = field(default_factory=list)

    def find(self, row: str, nodes: int, subject: str) -> Series | None:
        return next((s for s in self.series if (s.row, s.nodes, s.subject) == (row, nodes, subject)), None)

    def at(self, row: str, nodes: int, subject: str) -> Series:
        if not (series := self.find(row, nodes, subject)):
            self.series.append(series := Series(row, nodes, subject))
        return series

    def add(self, row: str, nodes: int, subject: str, samples: list[float], failure: str | None = None) -> None:
        series = self.at(row, nodes, subject)
        series.samples += [round(sample, 4) for sample in samples]
        series.failures += [failure] if failure else []
        progress(f"{nodes:3} nodes  {row:22} {subject:14} {failure or f'{statistics.median(samples):.2f}'}")

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), separators=(",", ":")).replace('{"row"', '\n{"row"') + "\n")

    @staticmethod
    def load(path: Path) -> "Results":
        fields = json.loads(path.read_text())
        return Results(**fields | {"series": [Series(**series) for series in fields["series"]]})


def machine() -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    processor = model[1] if model else platform.machine()
    return {
        "Machine": f"{len(os.sched_getaffinity(0))} cores of {processor}, {memory:.0f} GiB, shared by all nodes",
        "Kernel": platform.release().partition("-")[0],
        "Load before the run": f"{os.getloadavg()[0]:.1f}",
    }
