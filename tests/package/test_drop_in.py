"""NVIDIA's own Python package, as its wheel installs it, runs on Laneway."""

import subprocess
import sys
from pathlib import Path

import laneway
import pytest
from programs import NCCL, RANKS, laneway_run, run, run_ranks

PROGRAM = [sys.executable, Path(__file__).with_name("drop_in_ranks.py")]


@pytest.mark.parametrize("way", ["run", "activate"])
def test_both_algorithms(target, way):
    if way == "run":
        succeeded, printed = run_ranks(*laneway_run(target), *PROGRAM, target, limit=120)
    else:
        emulator = laneway.library_path().parent / "laneway/liblaneway_emulator.so"
        others = str(emulator) if target == "emulator" else f"{NCCL}/lib/libnccl.so.2"
        succeeded, printed = run_ranks(
            *PROGRAM, target, "activate", limit=120, LD_PRELOAD=others, LANEWAY_EMULATOR_HOST_MEMORY="1"
        )
    assert succeeded, printed
    for algorithm in ("high_throughput", "low_latency"):
        assert printed.count(f"{algorithm} is right with {laneway.library_path().resolve()}, 0.3.1") == RANKS


def test_activating_too_late_is_refused(tmp_path):
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", "other.so"], input=b"void ncclEpCreateGroup() {}", check=True)
    program = "import laneway; laneway.activate(); laneway.activate()"
    run(sys.executable, "-c", program)
    printed = run(sys.executable, "-c", program, succeeds=False, LD_PRELOAD=str(tmp_path / "other.so"))
    assert "another libnccl_ep.so is already loaded" in printed
