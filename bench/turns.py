"""Jobs that run side by side, and take turns to be timed.

A shared machine's speed drifts from one second to the next. Turns are far shorter, so all jobs see the same drift.
"""

import contextlib
import random
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from .cluster import Cluster, Outcome


@dataclass
class Job:
    process: subprocess.Popen[bytes]
    output: Path
    # To rank 0, which waits for its turn.
    line: socket.socket | None = None
    in_play: bool = True

    def await_request(self) -> None:
        with contextlib.suppress(ConnectionError, TimeoutError):
            if self.line and self.line.recv(1):
                return
        # The line stays open, so a job that is late waits for its time limit, not among the others' turns.
        self.in_play = False

    def take_turn(self) -> None:
        with contextlib.suppress(ConnectionError):
            if self.line:
                self.line.send(b"g")
        self.await_request()


def start(cluster: Cluster, command: list[str], limit: float, lifetime: float) -> Job:
    """Returns when the job is ready for its first turn, or has failed. `limit` bounds each turn."""
    path, output = cluster.fresh_path("turns"), cluster.fresh_path("output")
    deadline = time.monotonic() + limit
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        path.chmod(0o666)
        listener.settimeout(0.1)
        job = Job(cluster.start(["env", f"TURNS={path.name}", *command], lifetime, output), output)
        while not job.line and job.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                job.line = listener.accept()[0]
                job.line.settimeout(limit)
    job.await_request()
    return job


def run(cluster: Cluster, commands: list[list[str]], limit: float) -> list[Outcome]:
    """`limit` is what one job would be given alone."""
    lifetime = limit * len(commands)
    jobs = [start(cluster, command, limit, lifetime) for command in commands]
    while waiting := [job for job in jobs if job.in_play]:
        for job in random.sample(waiting, len(waiting)):
            job.take_turn()
    # Finishing a failed job clears the cluster, so all must have ended first.
    for job in jobs:
        job.process.wait()
        if job.line:
            job.line.close()
    return [cluster.finish(job.process, lifetime, job.output) for job in jobs]
