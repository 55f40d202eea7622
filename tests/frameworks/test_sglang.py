import pytest
from scenarios import check, every

SCENARIOS = (
    *every("v1", "normal low_latency auto", "bf16 fp8 ue8m0"),
    "low_latency_with_events",
    *every("v2", "prefill decode", "bf16 fp8 ue8m0"),
)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_sglang(scenario):
    check("sglang_ranks.py", "emulator", SCENARIOS, scenario)
