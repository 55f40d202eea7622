import sys

import pytest
import torch
import torch_placement
import torch_ranks
from programs import FULL, RANKS, ROOT, laneway_run, run, run_ranks


@pytest.fixture(scope="session")
def printed(target):
    """One start serves all scenarios, since importing PyTorch takes seconds."""
    return run_ranks(*laneway_run(target), sys.executable, torch_ranks.__file__, target)[1]


@pytest.mark.parametrize("scenario", torch_ranks.SCENARIOS + torch_ranks.GPU_SCENARIOS)
def test_layer(target, printed, scenario):
    if target != "gpu" and scenario in torch_ranks.GPU_SCENARIOS:
        pytest.skip("PyTorch has no graphs on the CPU")
    assert printed.count(f"passed {scenario.__name__}\n") == RANKS, printed


@FULL
def test_three_ranks(target):
    names = [scenario.__name__ for scenario in torch_placement.ON_ANY_RANKS]
    printed = run_ranks(*laneway_run(target), sys.executable, torch_ranks.__file__, target, *names, count=3)[1]
    assert [printed.count(f"passed {name}\n") for name in names] == [3] * len(names), printed


def lines_of_example(target, name):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return run(*laneway_run(target), *torchrun, "--nproc-per-node", "2", ROOT / "examples" / name).splitlines()


@FULL
def test_the_rebalancing_example_runs_by_itself(target):
    assert any("The runs match" in line for line in lines_of_example(target, "rebalance.py"))


def test_the_example_learns(target):
    lines = lines_of_example(target, "layer.py")
    losses = [line.split()[-3::2] for line in lines if "the loss went" in line]
    assert len(losses) == 2
    assert all(float(last) < 0.8 * float(first) for first, last in losses)


MAKE_A_GROUP = """
import torch, torch.distributed as dist, laneway.torch
dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
laneway.torch.Group(experts=2, topk=1, hidden=8, max_tokens=1).close()
dist.all_reduce(torch.ones(1, device="cuda"))
dist.destroy_process_group()
"""


CHECK_LIBRARIES = """
import ctypes, torch, laneway
library = ctypes.CDLL(laneway.library_path())
library.lanewayCheckLibraries()
"""
has_old_nccl = torch.__version__ < "2.14"


def test_a_missing_gpu_is_named():
    printed = run(sys.executable, "-c", MAKE_A_GROUP, succeeds=False, CUDA_VISIBLE_DEVICES="")
    assert "finds no GPU" in printed
    assert "laneway run --emulate" in printed


@pytest.mark.skipif(not has_old_nccl, reason="this PyTorch's NCCL is new enough")
def test_an_old_nccl_of_pytorch_is_named():
    gpu = torch.cuda.is_available()
    printed = run(sys.executable, "-c", MAKE_A_GROUP if gpu else CHECK_LIBRARIES, succeeds=not gpu)
    assert "uses NCCL 2.28.9, but this build needs 2.30.4 or newer" in printed
    assert "laneway run --nccl" in printed


def test_a_new_enough_nccl_is_accepted():
    """It takes the place of an old one. From PyTorch 2.14 on, none is given."""
    gpu = torch.cuda.is_available()
    program = MAKE_A_GROUP if gpu else CHECK_LIBRARIES
    printed = run(*laneway_run("gpu"), sys.executable, "-c", program, NCCL_DEBUG="VERSION")
    # Without a GPU, getting as far as the driver shows that NCCL was accepted.
    assert ("NCCL version 2.3" if gpu else "cannot load libcuda.so.1") in printed
    assert "2.28.9" not in printed
