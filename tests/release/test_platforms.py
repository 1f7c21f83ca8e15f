"""Each wheel and SDK of a finished release, on its own platform."""

import json
import re
import shutil
from pathlib import Path

import pytest
import systems

from release import artifacts, inventory, tools
from release.process import ROOT, run

pytestmark = [pytest.mark.release, pytest.mark.timeout(1200)]

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def manifest(dist):
    return inventory.read_manifest(dist)


@pytest.fixture(scope="module", params=systems.each(systems.Linux, systems.Windows, systems.Arm))
def system(request, tmp_path_factory, dist):
    system = request.param(tmp_path_factory.mktemp("system"))
    system.install(dist)
    return system


def examine(system, device, **options):
    return json.loads(system.python(system.path(HERE / "on_platform.py"), device, **options))


def compile_c(system, *words):
    run(tools.zig(), "cc", "-target", system.platform.zig_target, "-O2", "-s", *words)


@pytest.fixture(scope="module")
def driver(system):
    """The folder of a stand-in that has every function which the library binds."""
    folder, source = system.folder / "driver", HERE / "stand_in_driver.c"
    folder.mkdir()
    names = re.findall(r"\bX\((cu\w+)", (ROOT / "src/cuda/driver.h").read_text())
    others = [name for name in names if f"EXPORT {name}(" not in source.read_text()]
    stubs = "".join(f"EXPORT {name}(void) {{ return 0; }}\n" for name in others)
    (folder / "driver.c").write_text(source.read_text() + stubs)
    compile_c(system, "-shared", folder / "driver.c", "-o", folder / system.driver)
    return folder


def test_the_wheel_computes_attention(system, manifest):
    found = examine(system, "cpu")
    assert (found["version"], found["alias"]) == (manifest["version"], "2.8.3")
    assert found["cuda"]["kernels"] == manifest["kernels"]
    assert found["errors"]["float32"] < 1e-5
    assert found["errors"]["float16"] < 2e-3  # an ulp of results from 2 to 4
    assert "k" in found["refusal"] and "8" in found["refusal"]


def test_the_driver_is_found_and_called(system, driver, tmp_path):
    log = tmp_path / "log"
    variables = {"STAND_IN_CUDA": "12090", "STAND_IN_LOG": system.path(log)}
    found = examine(system, "gpu", libraries=driver, **variables)
    assert found["refusal"] is None
    (device,) = found["cuda"]["devices"]
    assert (device["name"], device["architecture"]) == ("Stand-in", "sm_90")
    assert device["memory_bytes"] == 80 << 30
    launches = [line.split() for line in log.read_text().splitlines()]
    assert launches[-1][0] == "merge"
    assert any(kernel.startswith("sm90_") for kernel, *_ in launches)
    for _, blocks, threads, stream in launches:
        assert int(blocks) > 0 and int(threads) % 32 == 0 and int(stream) == found["stream"]


def test_an_old_driver_is_named(system, driver):
    found = examine(system, "gpu", libraries=driver, STAND_IN_CUDA="11080")
    assert "supports CUDA 11.8" in found["refusal"]


def test_a_missing_driver_is_named(system):
    if system.platform is systems.LINUX and shutil.which("nvidia-smi"):
        pytest.skip("this machine has a driver")
    assert f"{system.driver} did not load" in examine(system, "gpu")["refusal"]


def test_the_sdks_example_builds_with_cmake_and_runs(system, dist, manifest, tmp_path):
    platform, sdk, build = system.platform, tmp_path / "oneflash", tmp_path / "build"
    shutil.unpack_archive(dist / artifacts.sdk_name(manifest["version"], platform), tmp_path)
    options = (f"-DZIG={tools.zig()}", f"-DZIG_TARGET={platform.zig_target}")
    options += ("--toolchain", ROOT / "cmake/zig.cmake", "-DCMAKE_BUILD_TYPE=Release")
    run(
        "cmake",
        "-S",
        sdk / "example",
        "-B",
        build,
        "-GNinja",
        f"-DCMAKE_PREFIX_PATH={sdk}",
        *options,
    )
    run("cmake", "--build", build)
    program = build / ("attention.exe" if platform.is_windows else "attention")
    assert f"oneflash {manifest['version']}:" in system.run(program, libraries=sdk / "lib")


def test_the_workflows_pass_actionlint():
    workflows = sorted(ROOT.glob(".github/workflows/*.yml"))
    assert workflows
    assert run(tools.ACTIONLINT.path(), *workflows, cwd=ROOT) == ""
