#!/usr/bin/python3
"""Gathers every rank's host, and checks that MPI knows who shares a node."""

import socket
import sys

from mpi4py import MPI

world = MPI.COMM_WORLD
host = socket.gethostname()
hosts = world.allgather(host)
node = world.Split_type(MPI.COMM_TYPE_SHARED)
assert node.size == hosts.count(host), (node.size, hosts)
assert world.allreduce(world.rank) == sum(range(world.size))
sys.stdout.write(f"rank {world.rank} ok\n")
