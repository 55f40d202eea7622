"""Runs the loader of a libtransformer_engine.so, and prints the file whose ncclEpCreateGroup it would call.

Its public calls need a GPU before they load anything, so this finds the loader in the library's symbol table.
"""

import ctypes
import subprocess
import sys

GET_SYMBOL = "_ZN18transformer_engine2ep7nccl_ep10get_symbolEPKc"
INITIALIZE = "_ZN18transformer_engine2ep7nccl_ep10initializeEv"

if "activate" in sys.argv:
    import laneway

    laneway.activate()

engine = sys.argv[1]
ctypes.CDLL("libnvrtc.so.13", mode=ctypes.RTLD_GLOBAL)  # as its Python package does
library = ctypes.CDLL(engine)
table = subprocess.run(["nm", "--defined-only", engine], capture_output=True, text=True, check=True).stdout
offsets = {words[2]: int(words[0], 16) for line in table.splitlines() if len(words := line.split()) == 3}
base = ctypes.cast(library.nvte_ep_initialize, ctypes.c_void_p).value - offsets["nvte_ep_initialize"]

ctypes.CFUNCTYPE(None)(base + offsets[INITIALIZE])()
function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(base + offsets[GET_SYMBOL])(b"ncclEpCreateGroup")
found = (ctypes.c_char_p * 4)()
ctypes.CDLL(None).dladdr(ctypes.c_void_p(function), found)
print("Transformer Engine calls", found[0].decode())
