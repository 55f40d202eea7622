"""What `meson install` and the wheel leave behind works without the build, and from another place."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import laneway
import pytest
from programs import ROOT, laneway_run, run, run_ranks

pytestmark = pytest.mark.skipif(not (ROOT / "build/wheel").is_dir(), reason="they need ./dev packages")
EXAMPLE = ROOT / "examples/layer.cc"


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run(ROOT / "dev", "install", folder / "first")
    return (folder / "first").rename(folder / "moved here")


def emulator_in(prefix):
    return prefix / "lib/laneway/liblaneway_emulator.so"


def check_example(prefix, program):
    printed = run(*laneway_run("emulator", [prefix / "bin/laneway"]), program)
    assert printed.count("all 16 tokens are right") == 2


def pkg_config(prefix, *options):
    return shlex.split(run("pkg-config", *options, "laneway", PKG_CONFIG_PATH=str(prefix / "lib/pkgconfig")))


def test_nothing_names_the_checkout(prefix):
    files = [path for folder in (prefix, Path(laneway.__file__).parent) for path in folder.rglob("*") if path.is_file()]
    assert {"libnccl_ep.a", "libnccl_ep.so", "laneway.hpp", "nccl_ep.h", "py.typed"} <= {path.name for path in files}
    for path in files:
        content = path.read_bytes()
        # A program keeps the names of its headers for their assertions, but opens none.
        used = run("objdump", "-p", path) if content.startswith(b"\x7fELF") else content.decode("latin-1")
        assert str(ROOT) not in used.replace(str(path), "") or path.suffix in (".pyc", ".a"), path
    doctor = run("sh", "-c", '"$0" doctor || true', prefix / "bin/laneway", LD_LIBRARY_PATH="")
    assert re.findall(rf"^(\w+) +[\d.]+, {re.escape(str(prefix))}/", doctor, re.MULTILINE) == [
        "Laneway",
        "NCCL",
        "NVRTC",
    ]
    assert "All 256 tokens match" in run(prefix / "bin/laneway", "demo", "--emulate")


def test_the_shared_library_has_only_the_public_functions_and_needs_only_the_system(prefix):
    headers = "".join(path.read_text() for path in (prefix / "include").rglob("*.h"))
    declared = set(re.findall(r"^(?:ncclResult_t|const char\*) (\w+)\(", headers, re.MULTILINE))
    assert len([name for name in declared if name.startswith("ncclEp")]) == 23
    for library in (prefix / "lib/libnccl_ep.so", laneway.library_path()):
        assert set(run("nm", "--dynamic", "--defined-only", "--format=just-symbols", library).split()) == declared
        needed = set(re.findall(r"NEEDED\s+(lib[\w+]+)", run("objdump", "-p", library)))
        assert needed <= {"libstdc++", "libm", "libgcc_s", "libc", "libdl", "libpthread"}


def test_an_installed_command_brings_its_own_deep_ep(prefix):
    program = Path(__file__).with_name("deep_ep_ranks.py")
    command = [*laneway_run("emulator", [prefix / "bin/laneway"]), sys.executable]
    assert str(prefix) in run(*command, "-c", "import deep_ep, laneway; laneway.activate(); print(laneway.__file__)")
    succeeded, printed = run_ranks(*command, program, "emulator", "normal_mode", NCCL_EP_COMM_SMS="3")
    assert succeeded, printed


def test_pkg_config_builds_the_example(prefix):
    flags = pkg_config(prefix, "--cflags", "--libs")
    run("c++", "-std=c++20", "-Wall", "-Wextra", "-Werror", EXAMPLE, *flags, emulator_in(prefix), "-o", "layer")
    check_example(prefix, "./layer")


@pytest.mark.parametrize("library", ["nccl_ep", "nccl_ep_static"])
def test_cmake_builds_the_example(prefix, library):
    project = Path(shutil.copytree(EXAMPLE.parent, "example")) / "CMakeLists.txt"
    project.write_text(project.read_text().replace("Laneway::nccl_ep", f"Laneway::{library}"))
    cmake = [sys.executable, "-m", "cmake"]
    run(*cmake, "-S", "example", "-B", "b", f"-DCMAKE_PREFIX_PATH={prefix}", f"-DGPU_LIBRARIES={emulator_in(prefix)}")
    run(*cmake, "--build", "b")
    check_example(prefix, "b/layer")


def test_the_archive_links_whole_into_a_shared_object(prefix):
    archive = ["-Wl,--whole-archive", prefix / "lib/libnccl_ep.a", "-Wl,--no-whole-archive"]
    run("c++", "-shared", *archive, "-Wl,--no-undefined", "-o", "libframework.so")
    exported = run("nm", "--dynamic", "--defined-only", "--demangle", "libframework.so")
    assert not re.findall(r"^\w+ \w (?:laneway|laneway_spdlog|spdlog|fmt)::.*", exported, re.MULTILINE)
    libraries = [Path("libframework.so").resolve(), emulator_in(prefix)]
    run("c++", "-std=c++20", EXAMPLE, *pkg_config(prefix, "--cflags"), *libraries, "-o", "layer")
    assert run("./layer", LD_LIBRARY_PATH=str(emulator_in(prefix).parent)).count("all 16 tokens are right") == 2


@pytest.mark.parametrize(("extra", "nvrtc"), [("nccl", 13), ("nccl-cu12", 12)])
def test_the_wheel_brings_the_parts_of_either_cuda(extra, nvrtc):
    (wheel,) = (ROOT / "build/wheel").glob("*-abi3-manylinux_*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "new env")
    run(sys.executable, "-m", "pip", "--python", "new env/bin/python", "install", f"{wheel}[{extra}]")
    assert "All 256 tokens match" in run("new env/bin/laneway", "demo", "--emulate")
    # The emulator stands in for the driver alone, and the doctor compiles with the NVRTC that it finds.
    Path("libcuda.so.1").symlink_to(ROOT / "build/emulator/liblaneway_emulator.so")
    driver = {"LD_LIBRARY_PATH": str(Path.cwd()), "LANEWAY_EMULATOR_DRIVER": f"{nvrtc}080"}
    doctor = run("sh", "-c", "'new env/bin/laneway' doctor || true", **driver)
    assert re.search(rf"NVRTC +{nvrtc}\.\d+, .*/new env/", doctor)
    assert re.search(r"NCCL +2\.\d+\.\d+, .*/new env/", doctor)
