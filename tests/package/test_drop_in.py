"""NVIDIA's own Python package and Transformer Engine, as their wheels install them, run on Laneway."""

import re
import subprocess
import sys
from pathlib import Path

import laneway
import pytest
import torch
from programs import LANEWAY, NCCL, RANKS, ROOT, laneway_run, run, run_ranks

PROGRAM = [sys.executable, Path(__file__).with_name("drop_in_ranks.py")]
ENGINE = ROOT / ".deps/transformer-engine"


@pytest.mark.parametrize("way", ["run", "activate"])
def test_both_algorithms(target, way):
    if way == "run":
        succeeded, printed = run_ranks(*laneway_run(target), *PROGRAM, target, limit=120)
    else:
        emulator = laneway.library_path().parent / "laneway/liblaneway_emulator.so"
        others = str(emulator) if target == "emulator" else f"{NCCL}/lib/libnccl.so.2"
        succeeded, printed = run_ranks(
            *PROGRAM, target, "activate", limit=120, LD_PRELOAD=others, LANEWAY_EMULATOR_HOST_MEMORY="1"
        )
    assert succeeded, printed
    for algorithm in ("high_throughput", "low_latency"):
        assert printed.count(f"{algorithm} is right with {laneway.library_path().resolve()}, 0.3.1") == RANKS


def make_empty_driver():
    """NVIDIA's copy of the library loads only beside a driver, and would otherwise lose by default."""
    needed = run("nm", "-Du", "--format=just-symbols", ENGINE / "transformer_engine/wheel_lib/libnccl_ep.so").split()
    source = "".join(f"void {name}() {{}}" for name in needed if re.fullmatch(r"cu[A-Z]\w+", name))
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", "libcuda.so.1"], input=source.encode(), check=True)


def library_of_transformer_engine(command, *arguments):
    nvidia = Path(torch.__file__).parents[1] / "nvidia"
    folders = [f"{NCCL}/lib", ENGINE / "nvidia/cu13/lib", nvidia / "cu13/lib", nvidia / "cudnn/lib", Path.cwd()]
    loader = Path(__file__).with_name("transformer_engine_loader.py")
    engine = ENGINE / "transformer_engine/wheel_lib/libtransformer_engine.so"
    printed = run(*command, sys.executable, loader, engine, *arguments, LD_LIBRARY_PATH=":".join(map(str, folders)))
    return Path(printed.split("Transformer Engine calls ")[1].strip()).resolve()


@pytest.mark.skipif(not ENGINE.exists(), reason="./dev packages has not installed Transformer Engine")
def test_transformer_engine_takes_laneway():
    make_empty_driver()
    assert "transformer_engine" in library_of_transformer_engine([]).parts
    assert library_of_transformer_engine([], "activate") == laneway.library_path().resolve()
    assert library_of_transformer_engine([*LANEWAY, "run", "--"]) == laneway.library_path().resolve()
    built = library_of_transformer_engine([ROOT / "build/tools/laneway", "run", "--"])
    assert built == (ROOT / "build/libnccl_ep.so.0").resolve()


def test_activating_too_late_is_refused(tmp_path):
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-Wl,-soname,libnccl_ep.so.0", "-o", "other.so"],
        input=b"void ncclEpCreateGroup() {}",
        check=True,
    )
    program = "import laneway; laneway.activate(); laneway.activate()"
    run(sys.executable, "-c", program)
    printed = run(sys.executable, "-c", program, succeeds=False, LD_PRELOAD=str(tmp_path / "other.so"))
    assert "another libnccl_ep.so is already loaded" in printed
    printed = run(sys.executable, "-c", f"import ctypes; ctypes.CDLL('./other.so'); {program}", succeeds=False)
    assert "another libnccl_ep.so is already loaded" in printed
