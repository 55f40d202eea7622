import json
import sys
from pathlib import Path

import pytest
from programs import FULL, RANKS, ROOT, laneway_run, run, run_ranks, scenarios_in

PROGRAM = Path(__file__).with_name("experts_ranks.py")
GPU_SCENARIOS = scenarios_in(PROGRAM, "GPU_SCENARIOS")


@pytest.fixture(scope="session")
def printed(target):
    return run_ranks(*laneway_run(target), sys.executable, PROGRAM, target)[1]


@pytest.mark.parametrize("scenario", scenarios_in(PROGRAM) + GPU_SCENARIOS)
def test_experts(target, printed, scenario):
    if target != "gpu" and scenario in GPU_SCENARIOS:
        pytest.skip("PyTorch has no graphs on the CPU")
    assert printed.count(f"passed {scenario}\n") == RANKS, printed


def test_ranks_run_as_threads():
    command = [sys.executable, ROOT / "examples/overlap.py", "--scale-model", "--json"]
    result = json.loads(run(*laneway_run("emulator"), *command, CUDA_VISIBLE_DEVICES="").splitlines()[-1])
    assert result == {"preset": "tiny", "device": "the emulator", "scale_model": True, "verified": True}


@FULL
def test_a_fitted_table_evens_out_thread_ranks():
    trace = ROOT / "traces/granite3-1b.csv"
    command = [sys.executable, ROOT / "examples/balance.py", trace, trace]
    result = json.loads(run(*laneway_run("emulator"), *command, CUDA_VISIBLE_DEVICES="").splitlines()[-1])
    assert result["invariant"] == result["by_rank"]
    assert result["invariant"]["imbalance"] < 1.2 < result["in_order"]["imbalance"]


def test_triton_stays_optional():
    run(sys.executable, "-c", "import sys; sys.modules['triton'] = None; import laneway.torch")
