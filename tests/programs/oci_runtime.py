#!/usr/bin/python3
"""oci_runtime.py BUNDLE HIDDEN: a stand-in for an OCI runtime, to be run under `unshare -rm`.

It hides /tmp, /run and the directory HIDDEN, as a root of its own would, and makes the bundle's bind mounts.
It then makes HIDDEN read-only, and runs the bundle's process.
"""
import json
import os
import subprocess
import sys

bundle, hidden = sys.argv[1:]
with open(f"{bundle}/config.json") as file:
    config = json.load(file)
binds = [(os.open(mount["source"], os.O_PATH), mount["destination"]) for mount in config.get("mounts") or []]
for path in ["/tmp", "/run", hidden]:
    subprocess.run(["mount", "-n", "-t", "tmpfs", "none", path], check=True)
for source, destination in binds:
    os.makedirs(destination, exist_ok=True)
    bind = ["mount", "-n", "--no-canonicalize", "--bind", f"/proc/self/fd/{source}", destination]
    subprocess.run(bind, check=True, pass_fds=[source])
subprocess.run(["mount", "-n", "-o", "remount,ro,bind", hidden], check=True)
process = config["process"]
os.chdir(process["cwd"])
os.execvpe(process["args"][0], process["args"], dict(entry.split("=", 1) for entry in process["env"]))
