#!/usr/bin/python3
"""Gives one of Fenceline's sockets bad input, and fails unless each connection is dropped.

bad_caller.py node|srun BOOTSTRAP    the port of this host's node 1, or srun's, of step 1.0
bad_caller.py forward SOCKET         the socket that Slurm forwards to
bad_caller.py ranks PORT             the ranks' listener
bad_caller.py claim BOOTSTRAP PMIX_MAJOR COUNT CLAIMED SENT
                                     as COUNT proved peers of node 1, starts a frame each

Idle connections stay open until standard input closes.
"""

import hmac
import os
import socket
import struct
import sys
from collections.abc import Callable

Dial = Callable[[], socket.socket]

MAGIC = b"FENCELN\n"
LAUNCHER = 0xFFFFFFFF
CHALLENGE_BYTES = 48
FLOOD = 600
kept: list[socket.socket] = []


class Bootstrap:
    def __init__(self, text: str) -> None:
        version, digits = text.split(":")
        fields = bytes.fromhex(digits)
        self.version, self.secret, self.rest = int(version), fields[:32], iter(fields[32:])
        self.node_port = self.number()
        self.launcher_port = self.number() and self.number()

    def number(self) -> int:
        byte = next(self.rest)
        return byte if byte < 128 else byte - 128 + (self.number() << 7)

    def hello(self, to: int, step: int = 0, caller: tuple[int, int] = (0, 0), pmix: int = 0) -> bytes:
        fields = MAGIC + struct.pack(">HHQ5IH", self.version, pmix, 0, 1, *caller, step, to, 0) + os.urandom(16)
        return fields + self.sign(b"hello", fields)

    def sign(self, purpose: bytes, data: bytes) -> bytes:
        return hmac.digest(self.secret, purpose + b"\0" + data, "sha256")

    def begin(self, connection: socket.socket, hello: bytes) -> bytes:
        """Sends the hello, and returns the proof that would complete the handshake."""
        connection.sendall(hello)
        challenge = connection.recv(CHALLENGE_BYTES, socket.MSG_WAITALL)
        assert len(challenge) == CHALLENGE_BYTES, "a good hello was refused"
        return self.sign(b"caller", hello + challenge[:16])


def dialler(family: int, address: str | tuple[str, int]) -> Dial:
    def dial() -> socket.socket:
        connection = socket.socket(family)
        connection.connect(address)
        connection.settimeout(60)
        return connection

    return dial


def loopback(port: int) -> Dial:
    return dialler(socket.AF_INET, ("127.0.0.1", port))


def expect_drop(connection: socket.socket, data: bytes = b"") -> None:
    with connection:
        try:
            connection.sendall(data)
            assert connection.recv(1) == b"", f"{data[:20]!r} got an answer"
        except (ConnectionResetError, BrokenPipeError):
            pass


def flood(dial: Dial, garbage: bytes, half: bytes) -> None:
    for _ in range(FLOOD):
        expect_drop(dial(), garbage)
    for number in range(FLOOD):
        kept.append(dial())
        kept[-1].sendall(half if number % 2 else b"")
    # The oldest give way to newer ones; the newest run out of time.
    for connection in (kept[0], kept[1], kept[-2], kept[-1]):
        expect_drop(connection)
    kept.extend(dial() for _ in range(FLOOD // 2))


def try_port(bootstrap: Bootstrap, port: int, node: int) -> None:
    dial, hello = loopback(port), bootstrap.hello(node)
    expect_drop(dial(), b"\xff" * 4096)
    expect_drop(dial(), hello[:-32] + os.urandom(32))
    expect_drop(dial(), bootstrap.hello(node, step=1))
    with dial() as first:
        recorded = bootstrap.begin(first, hello)
    replay = dial()
    bootstrap.begin(replay, hello)
    expect_drop(replay, recorded)
    flood(dial, b"not a hello", hello[:40])


def try_forward(path: str) -> None:
    def message(data: bytes) -> bytes:
        return struct.pack(">II", os.getuid(), len(data)) + data

    dial = dialler(socket.AF_UNIX, path)
    expect_drop(dial(), struct.pack(">II", 0, 0xFFFFFFFF))
    expect_drop(dial(), message(Bootstrap("1:" + "00" * 34).hello(1) + bytes(32)))
    flood(dial, message(b"not a batch"), struct.pack(">II", 0, 200 << 20) + b"start")


def try_ranks(port: int) -> None:
    def header(length: int) -> bytes:
        return struct.pack("@iIN", -1, 0xFFFFFFFF, length)

    dial = loopback(port)
    stranger = b"native\0" + struct.pack(">I", 8) + bytes(8) + b"\0slurm.pmix.1.0\0" + bytes(100)
    expect_drop(dial(), header(len(stranger)) + stranger)
    expect_drop(dial(), header(0xFFFFFFFF) + bytes(1 << 17))
    flood(dial, header(7) + b"garbage", header(60000) + b"start")


def claim(bootstrap: Bootstrap, pmix: int, count: int, claimed: int, sent: int) -> None:
    for number in range(count):
        try:
            connection = loopback(bootstrap.node_port)()
            proof = bootstrap.begin(connection, bootstrap.hello(1, caller=(7, number), pmix=pmix))
            connection.sendall(proof + struct.pack(">IQQ", claimed, 1, 0) + bytes(sent))
        except (ConnectionError, AssertionError):
            if not number:
                raise
            return
        kept.append(connection)
        del kept[:-FLOOD]


match sys.argv[1:]:
    case ["node", text]:
        try_port(Bootstrap(text), Bootstrap(text).node_port, 1)
    case ["srun", text]:
        try_port(Bootstrap(text), Bootstrap(text).launcher_port, LAUNCHER)
    case ["forward", path]:
        try_forward(path)
    case ["ranks", port]:
        try_ranks(int(port))
    case ["claim", text, *numbers]:
        claim(Bootstrap(text), *map(int, numbers))
    case _:
        sys.exit(__doc__)
print("done", flush=True)
sys.stdin.read()
