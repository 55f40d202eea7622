import pytest
from scenarios import check, every

SCENARIOS = (
    *every("training", "functions dispatcher", "bfloat16 float32"),
    "recomputed_training",
    *every("inference inference_in_a_graph", "functions dispatcher"),
)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_torchtitan(target, scenario):
    check("torchtitan_ranks.py", target, SCENARIOS, scenario)
