"""What all rank programs share. Each is started as `PROGRAM TARGET SCENARIO...`."""

import os
import sys
import time

import plain_layer as plain
import pytest
import torch
import torch.distributed as dist

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ON_GPU = sys.argv[1] == "gpu"
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
LOCAL_EXPERTS = plain.EXPERTS // RANKS
OWN_EXPERTS = slice(RANK * LOCAL_EXPERTS, (RANK + 1) * LOCAL_EXPERTS)
# A few roundings, as a share of the largest wanted value.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}

_errors = []


def compare(name, found, wanted, dtype):
    """A difference fails the scenario only at its end, so that the ranks stay in step for the next one."""
    assert found.shape == wanted.shape, name
    found, wanted = (tensor.detach().cpu().double() for tensor in (found, wanted))
    error = (found - wanted).abs().max() / wanted.abs().max().clamp_min(1e-30) if wanted.numel() else torch.zeros(())
    _errors.append((error.nan_to_num(torch.inf).item(), name, TOLERANCES[dtype]))


def in_zones(rows, starts, counts):
    """Return whether each local expert owns each row. It never waits for the GPU, so that it can be captured."""
    index = torch.arange(len(rows), device=rows.device)
    return (index >= starts[:, None]) & (index < (starts + counts)[:, None])


def say(line):
    """One write keeps the lines of two ranks apart."""
    print(f"{line}\n", end="", flush=True)


def run_scenarios(functions):
    # This fills new tensors with NaN, so that an output that nothing wrote cannot be right by chance.
    torch.use_deterministic_algorithms(not ON_GPU, warn_only=True)
    for scenario in sys.argv[2:]:
        name, *arguments = scenario.split("-")
        _errors.clear()
        start = time.monotonic()
        try:
            functions[name](*arguments)
        except pytest.skip.Exception as reason:
            say(f"skipped {scenario}: {reason}")
            continue
        worst, where, _ = max(_errors)
        say(f"measured {scenario}: error {worst:.1e} in {where}, {time.monotonic() - start:.1f} s")
        wrong = [(where, error) for error, where, tolerance in _errors if error > tolerance]
        say(f"failed {scenario}: {wrong}" if wrong else f"passed {scenario}")
    dist.barrier()
    dist.destroy_process_group()
