import pytest
from scenarios import check, every

SCENARIOS = (
    *every("high_throughput", "bf16 fp8"),
    *every("low_latency", "bf16 fp8 ue8m0"),
    *every("v2", "flat expanded", "sync nosync", "bf16 fp8 mxfp8"),
    "a_rank_is_masked_and_returns",
)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_vllm(scenario):
    check("vllm_ranks.py", "emulator", SCENARIOS, scenario)
