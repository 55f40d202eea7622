"""Running commands, and programs of several ranks."""

import ast
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
LANEWAY = [sys.executable, "-m", "laneway"]
# The folder of an NCCL that is new enough, for a PyTorch whose own is not.
NCCL = os.environ.get("LANEWAY_TEST_NCCL", "")
RANKS = 2
IS_FULL = "LANEWAY_FULL_TESTS" in os.environ
FULL = pytest.mark.skipif(not IS_FULL, reason="it needs ./dev packages --full")
ONE_MACHINE = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "OMP_NUM_THREADS": "1",
}


def run(*command, succeeds=True, **variables):
    """Return what the command printed."""
    done = subprocess.run(
        command,
        env=os.environ | ONE_MACHINE | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
        check=False,
    )
    assert (done.returncode == 0) == succeeds, done.stdout
    return done.stdout


def scenarios_in(program, table="SCENARIOS"):
    """Return the names in a list of a program that only its ranks can import."""
    tables = {
        node.targets[0].id: node.value
        for node in ast.parse(program.read_text()).body
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
    }
    return [entry.id for entry in tables[table].elts if isinstance(entry, ast.Name)]


def laneway_run(target, command=LANEWAY):
    options = ["--emulate"] if target == "emulator" else ["--nccl", NCCL] * bool(NCCL)
    return [*command, "run", *options, "--"]


def run_ranks(*command, limit=600, count=RANKS, **variables):
    """Return whether every rank succeeded, and what they printed. The first failure ends them all."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("a+") as log:
        shared = os.environ | ONE_MACHINE | variables | {"WORLD_SIZE": str(count), "STORE": f"file://{folder}/store"}
        ranks = [
            subprocess.Popen(command, env=shared | {"RANK": str(rank)}, cwd=folder, stdout=log, stderr=log)
            for rank in range(count)
        ]
        deadline = time.monotonic() + limit
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.1)
        for rank in ranks:
            rank.kill()
            rank.wait()
        log.seek(0)
        return codes == [0] * count, log.read()
