"""The Python tests use Laneway from outside the checkout. `./dev packages` and `./dev frameworks` run them."""

import pytest
import torch


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session", params=["emulator", "gpu"])
def target(request):
    if request.param == "gpu" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param


def pytest_unconfigure(config):
    """End as the other test runs do."""
    counts = config.pluginmanager.get_plugin("terminalreporter").stats
    failed = len(counts.get("failed", [])) + len(counts.get("error", []))
    print(f"{len(counts.get('passed', []))} passed, {failed} failed")
