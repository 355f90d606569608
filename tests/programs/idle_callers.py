#!/usr/bin/python3
"""idle_callers.py COUNT PORT: holds that many loopback connections until the file "leave" exists.

Every other one sends the start of a greeting. The file "calling" appears once all are made.
"""
import contextlib
import pathlib
import resource
import socket
import sys
import time

count, port = map(int, sys.argv[1:])
most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

callers = []
for index in range(count):
    callers.append(socket.create_connection(("127.0.0.1", port), timeout=20))
    if index % 2:
        # The server may have hung up already.
        with contextlib.suppress(ConnectionError):
            callers[-1].send(bytes(5))
pathlib.Path("calling").touch()
while not pathlib.Path("leave").exists():
    time.sleep(0.1)
