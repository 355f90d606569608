"""Speaks PMI-1 by hand: sends each argument as a line, and prints the replies.

LONG stands for 2 MiB, and WAIT waits for a signal.
"""

import os
import signal
import socket
import sys

channel = socket.socket(fileno=int(os.environ["PMI_FD"])).makefile("rw")
for line in ["cmd=init pmi_version=1 pmi_subversion=1", *sys.argv[1:], "cmd=finalize"]:
    if line == "WAIT":
        signal.pause()
    print(line.replace("LONG", "x" * (2 << 20)), file=channel, flush=True)
    print(channel.readline(), end="", flush=True)
