"""Running a framework's scenarios on every rank.

A scenario is the name of a function of the rank program, followed by its arguments, all joined by dashes. Only the
ranks import a framework, since that takes many seconds and changes PyTorch's global state.
"""

import functools
import itertools
import os
import re
import sys
from pathlib import Path

import programs
import pytest

VARIABLES = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    # Megatron would compile its router and activations, which takes longer than all else and moves no token.
    "TORCHDYNAMO_DISABLE": "1",
}
EMULATOR_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "NCCL_EP_COMM_SMS": "3",
    # Without this vLLM asks PyTorch's NCCL communicator for a network, and a Gloo group has none.
    "EP_DISABLE_GIN": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    # The packages are installed without bytecode, and compiling it is most of an import.
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONPYCACHEPREFIX": str(Path(sys.prefix, "pycache")),
}


def every(*choices):
    """Return the scenarios that take one word from each of `choices`."""
    return tuple("-".join(words) for words in itertools.product(*map(str.split, choices)))


@functools.cache
def printed_by(program, target, scenarios):
    # The ranks start in another folder, where a relative entry would find nothing.
    folders = [*os.environ.get("PYTHONPATH", "").split(":"), "tests/package"]
    path = {"PYTHONPATH": ":".join(str(programs.ROOT / folder) for folder in folders if folder)}
    variables = VARIABLES | path | (EMULATOR_VARIABLES if target == "emulator" else {})
    command = [*programs.laneway_run(target), sys.executable, Path(__file__).with_name(program), target, *scenarios]
    return programs.run_ranks(*command, **variables)


def check(program, target, scenarios, scenario):
    """One start of `program` serves all of `scenarios`."""
    ended_well, printed = printed_by(program, target, scenarios)
    if skipped := re.search(f"skipped {scenario}: (.*)", printed):
        pytest.skip(skipped[1])
    assert printed.count(f"passed {scenario}\n") == programs.RANKS, printed
    assert ended_well or scenario != scenarios[-1], printed
    print(*re.findall(f"measured {scenario}: .*", printed), sep="\n")
