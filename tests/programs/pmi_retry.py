"""A child's init is refused while its parent is the rank, and tried again when the parent has finalized."""

import os
import socket

INIT = "cmd=init pmi_version=1 pmi_subversion=1"
channel = socket.socket(fileno=int(os.environ["PMI_FD"])).makefile("rw")
parent, child = socket.socketpair()


def call(line):
    print(line, file=channel, flush=True)
    print(channel.readline(), end="", flush=True)


call(INIT)
if os.fork():
    parent.recv(1)
    call("cmd=finalize")
    parent.send(b".")
    os.wait()
else:
    call(INIT)
    call("cmd=put key=broken\nin two")
    child.send(b".")
    child.recv(1)
    for line in [INIT, "cmd=get_appnum", "cmd=finalize"]:
        call(line)
