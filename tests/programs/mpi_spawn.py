#!/usr/bin/python3
"""Spawns itself. The first argument names what parents and children then do."""

import os
import signal
import sys
import time

from mpi4py import MPI

WORLD, PARENT = MPI.COMM_WORLD, MPI.Comm.Get_parent()
IS_CHILD = PARENT != MPI.COMM_NULL
SELF = os.path.abspath(__file__)
AWKWARD = ["", "two words", "'single'", '"double"', "a\nb", "%t", "%o", "$HOME", "`id`", "*", ":", "\\", "--help", "é", ""]


def say(text):
    os.write(1, f"{text}\n".encode())


def info(**hints):
    made = MPI.Info.Create()
    for key, value in hints.items():
        made.Set(key, value)
    return made


def parse_hints(hints):
    """Open MPI 5 warns that the `env` key is old, and Open MPI 4 knows no other."""
    pairs = dict(hint.split("=", 1) for hint in hints)
    if "env" in pairs and MPI.get_vendor()[1] >= (5,):
        pairs["PMIX_ENVAR"] = pairs.pop("env")
    return info(**pairs)


def meet(count):
    return PARENT if IS_CHILD else WORLD.Spawn(SELF, sys.argv[1:], int(count))


def add_up(inter, high):
    merged = inter.Merge(high)
    assert merged.size == inter.size + inter.remote_size
    assert merged.allreduce(merged.rank) == sum(range(merged.size))
    merged.Free()
    inter.Disconnect()


def generations(*counts):
    """Each generation spawns the next, and then adds up with its parent."""
    universe = WORLD.Get_attr(MPI.UNIVERSE_SIZE)
    step, host = os.environ["SLURM_STEP_ID"], MPI.Get_processor_name()
    say(f"step {step} rank {WORLD.rank} on {host} uid {os.getuid()} universe {universe}")
    if counts:
        add_up(WORLD.Spawn(SELF, ["generations", *counts[1:]], int(counts[0])), False)
    if IS_CHILD:
        add_up(PARENT, True)


def applications(*arguments):
    if IS_CHILD:
        place = (WORLD.Get_attr(MPI.APPNUM), MPI.Get_processor_name(), os.getcwd())
        PARENT.gather((*place, os.environ.get("COLOUR"), os.environ["INHERITED"], list(arguments)), root=0)
        return PARENT.Disconnect()
    here = os.getcwd()
    os.makedirs("a %t dir", exist_ok=True)
    hints = [info(host="n2", wdir="/tmp", env="COLOUR=dark 'red'"), info(host="n1:1,n0", wdir="a %t dir"), info(host="n2")]
    lists = [["applications", *AWKWARD], ["applications"], ["applications", "last"]]
    children = WORLD.Spawn_multiple([SELF] * 3, lists, [1, 2, 1], hints)
    seen = children.gather(None, root=MPI.ROOT)
    assert seen == [
        (0, "n2", "/tmp", "dark 'red'", "yes", AWKWARD),
        (1, "n1", f"{here}/a %t dir", None, "yes", []),
        (1, "n0", f"{here}/a %t dir", None, "yes", []),
        (2, "n2", here, None, "yes", ["last"]),
    ], seen
    children.Disconnect()


def refused(command, count, *hints):
    """The first application is sound, and must not outlive the refusal. A later spawn works."""
    try:
        hints = parse_hints(hints)
        WORLD.Spawn_multiple(["sleep", command], [["600"], []], [1, int(count)], [info(), hints])
    except MPI.Exception:
        return generations("1")
    raise AssertionError("the spawn succeeded")


def hinted(command, count, *hints):
    """Spawns `command`, which leads to this program, with the hints. The children say how they find themselves."""
    add_up(WORLD.Spawn(command, ["describe", *AWKWARD], int(count), parse_hints(hints)), False)


def describe(*arguments):
    assert list(arguments) == AWKWARD, arguments
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    say(f"child {WORLD.rank} of image <{os.environ.get('IMAGE', '')}> in <{os.getcwd()}> on CPUs <{cpus}>")
    if "SPAWN_AGAIN" in os.environ:
        hinted(SELF, 1, "wdir=/")
    add_up(PARENT, True)


def resident(name):
    """Runs until the file NAME.end appears. Each time that NAME.spawn does, it spawns and removes that file."""
    say(f"rank {WORLD.rank} waits")
    while not WORLD.bcast(os.path.exists(f"{name}.end")):
        if WORLD.bcast(os.path.exists(f"{name}.spawn")):
            add_up(WORLD.Spawn(SELF, ["generations"], 2, info(host="n0:1,n1:1")), False)
            if WORLD.rank == 0:
                os.remove(f"{name}.spawn")
        time.sleep(0.2)


def other(command, count):
    WORLD.Spawn(command, [], int(count))
    raise AssertionError("the spawn succeeded")


def outlive(code):
    meet(1).Disconnect()
    MPI.Finalize()
    if IS_CHILD:
        while os.system("squeue -hs -o %i | grep -q '[.]0$'") == 0:
            time.sleep(0.2)
        say("the child outlived its parent")
        sys.exit(int(code))


def stay(side="", mishap=""):
    """Both sides stay connected for ever, unless the last rank of one meets a mishap."""
    meet(3).Barrier()
    say("connected")
    if side == ("child" if IS_CHILD else "parent") and WORLD.rank == WORLD.size - 1:
        WORLD.Abort(7) if mishap == "abort" else os.kill(os.getpid(), signal.SIGSEGV)
    time.sleep(600)


def abort_with_spawns_waiting():
    """Rank 0's children take all slots. Its abort frees them, while the other ranks wait for room."""
    if IS_CHILD:
        say(f"child of step {os.environ['SLURM_STEP_ID']}")
        PARENT.Barrier()
        time.sleep(600)
    if WORLD.rank == 0:
        MPI.COMM_SELF.Spawn(SELF, sys.argv[1:], 3).Barrier()
    WORLD.Barrier()
    if WORLD.rank == 0:
        time.sleep(1)
        WORLD.Abort(7)
    MPI.COMM_SELF.Spawn("echo", ["child of step, too late"], 1)


def port(role, way, name):
    """Two steps meet at a port, which goes by file or by name. The role "open" leaves without accepting."""
    address = None
    if WORLD.rank == 0 and role != "connect":
        address = MPI.Open_port()
        if way == "name":
            MPI.Publish_name(name, address)
        with open(f"{name}.new", "w") as file:
            file.write(address if way == "file" else "")
        os.rename(f"{name}.new", name)
    elif WORLD.rank == 0:
        while not os.path.exists(name):
            time.sleep(0.05)
        address = open(name).read() if way == "file" else MPI.Lookup_name(name)
    if role == "open":
        while not os.path.exists("go"):
            time.sleep(0.05)
        return
    add_up(WORLD.Accept(address) if role == "accept" else WORLD.Connect(address), role == "connect")


rank = WORLD.rank
globals()[sys.argv[1]](*sys.argv[2:])
if not IS_CHILD:
    say(f"rank {rank} ok")
