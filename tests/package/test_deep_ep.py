import sys
from pathlib import Path

import laneway
import pytest
from programs import LANEWAY, RANKS, laneway_run, run, run_ranks, scenarios_in

PROGRAM = Path(__file__).with_name("deep_ep_ranks.py")
STREAMS = Path(__file__).with_name("deep_ep_streams.py")
GPU_SCENARIOS = scenarios_in(STREAMS, "GPU_SCENARIOS")
OURS = (Path(laneway.__file__).parent / "site/deep_ep/__init__.py").resolve()
SHOW = "import deep_ep; print('found', deep_ep.__file__)"
SHOW_IN_CHILD = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {SHOW!r}], check=True)"


@pytest.fixture(scope="session")
def printed(target):
    return run_ranks(*laneway_run(target), sys.executable, PROGRAM, target, NCCL_EP_COMM_SMS="3")[1]


@pytest.mark.parametrize("scenario", scenarios_in(PROGRAM) + scenarios_in(STREAMS) + GPU_SCENARIOS)
def test_calls(target, printed, scenario):
    if target != "gpu" and scenario in GPU_SCENARIOS:
        pytest.skip("PyTorch has no streams or graphs on the CPU")
    assert printed.count(f"passed {scenario}\n") == RANKS, printed


def test_calls_across_teams():
    chosen = ["normal_mode", "any_batch_on_one_rank", "elastic_modes", "two_hooks_are_pending"]
    chosen += ["decoding_matches_a_dispatch_that_waits"]
    command = [*laneway_run("emulator"), sys.executable, PROGRAM, "emulator", *chosen]
    succeeded, printed = run_ranks(*command, NCCL_EP_COMM_SMS="3", NCCL_LSA_TEAM_SIZE="1", NCCL_EP_DEBUG="1")
    assert succeeded, printed
    assert "in teams of 1" in printed
    assert printed.count("passed ") == len(chosen) * RANKS


def test_it_wins_over_an_installed_deep_ep(tmp_path):
    (tmp_path / "other/deep_ep").mkdir(parents=True)
    other = tmp_path / "other/deep_ep/__init__.py"
    other.touch()

    def found(*command, succeeds=True):
        printed = run(*command, succeeds=succeeds, PYTHONPATH=f"{other.parents[1]}:{OURS.parents[3]}")
        return {Path(line[6:]).resolve() for line in printed.splitlines() if line.startswith("found ")} or printed

    python = [sys.executable, "-c"]
    assert found(*python, SHOW) == {other}
    assert found(*LANEWAY, "run", "--", *python, SHOW_IN_CHILD) == {OURS}
    assert found(*python, f"import laneway; laneway.activate(); {SHOW}; laneway.activate(); {SHOW_IN_CHILD}") == {OURS}
    late = found(*python, "import deep_ep, laneway; laneway.activate()", succeeds=False)
    assert "another deep_ep is already loaded" in late
