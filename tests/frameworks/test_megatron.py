import pytest
from scenarios import check, every

SCENARIOS = every("equal_batches all_batches_grow one_batch_grows", "deepep deepepv2", "bfloat16 float32")


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_megatron(target, scenario):
    check("megatron_ranks.py", target, SCENARIOS, scenario)
