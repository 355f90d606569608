#!/usr/bin/python3
"""Maps a function over a pool that fills the allocation's free slots."""

import socket
import time

from mpi4py.futures import MPIPoolExecutor


def square(number):
    time.sleep(0.05)
    return number * number, socket.gethostname()


if __name__ == "__main__":
    with MPIPoolExecutor() as pool:
        squares, hosts = zip(*pool.map(square, range(40)))
    assert list(squares) == [number * number for number in range(40)]
    print("workers on", *sorted(set(hosts)))
    print("rank 0 ok")
