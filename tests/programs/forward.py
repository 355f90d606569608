#!/usr/bin/python3
"""forward.py NODE SOCKET TEXT: sends TEXT by slurm_forward_data, and prints what that returns."""

import ctypes
import glob
import sys

[library] = glob.glob("/usr/lib/*/slurm-wlm/libslurmfull.so")
slurm = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
slurm.slurm_init(None)
node, socket, text = (argument.encode() for argument in sys.argv[1:])
print(slurm.slurm_forward_data(ctypes.byref(ctypes.c_char_p(node)), socket, len(text), text))
