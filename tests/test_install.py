"""The wheel in fresh environments, outside the checkout, with pip and with uv.

The environments borrow torch and transformers from the one that runs the tests.
"""

import email
import importlib.metadata
import os
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from programs import ROOT, run, run_python

pytestmark = [
    pytest.mark.install,
    pytest.mark.timeout(900),
    pytest.mark.xdist_group("install"),  # so that only one worker builds the wheel
    pytest.mark.skipif(sys.platform == "win32", reason="expects a POSIX environment's layout"),
]

CLEAN = {
    key: text for key, text in os.environ.items() if not key.startswith(("PYTHON", "ONEFLASH"))
}


FOR_THE_CPU = (
    "--no-deps",
    "--no-build-isolation",
    "-Ccmake.define.ONEFLASH_CUDA_ARCHITECTURES=none",
)


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """A folder with oneflash, built from a git URL for the CPU alone, and its aliases."""
    folder = tmp_path_factory.mktemp("wheels")
    if given := os.environ.get("ONEFLASH_TEST_WHEEL"):
        (folder / Path(given).name).symlink_to(Path(given).resolve())
    else:
        source = f"git+{ROOT.as_uri()}" if (ROOT / ".git").exists() else ROOT
        run(sys.executable, "-m", "pip", "wheel", *FOR_THE_CPU, "--wheel-dir", folder, source)
    run(sys.executable, ROOT / "python/wheels/alias_wheels.py", folder)
    return folder


def fake_wheel(folder, name, version, requires="", files=None):
    info = f"{name}-{version}.dist-info"
    contents = {
        **(files or {}),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    contents[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*contents, f"{info}/RECORD"])
    wheel = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in contents.items():
            archive.writestr(path, text)
    return wheel


class Environment:
    def __init__(self, folder, installer, wheels):
        run(sys.executable, "-m", "venv", "--without-pip", folder / "env")
        self.folder, self.python, self.installer = folder, folder / "env/bin/python", installer
        (self.site,) = folder.glob("env/lib/python*/site-packages")
        (self.site / "zz_borrowed.pth").write_text(str(Path(torch.__file__).parent.parent))
        (self.wheel,) = wheels.glob("oneflash-*")

    def manage(self, verb, *words):
        if self.installer == "uv":
            command = ("uv", "pip", verb, "--python", self.python, "--offline")
        else:
            command = ("pip", "--python", self.python, verb, *["--yes"] * (verb == "uninstall"))
        run(
            sys.executable, "-m", *command, *["--no-index"] * (verb == "install"), *words, env=CLEAN
        )

    def run(self, code):
        return run_python(code, self.python, env=CLEAN, cwd=self.folder)

    def files(self):
        return {path for path in self.site.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture(params=["pip", "uv"])
def environment(request, tmp_path, wheels):
    # Even a search for pip's module breaks setuptools, and so torch's compiler, in this process.
    if not list(importlib.metadata.distributions(name=request.param)):
        pytest.skip(f"{request.param} is not installed")
    environment = Environment(tmp_path, request.param, wheels)
    # uv does not look through a .pth file for what is installed, so it gets empty stand-ins.
    if request.param == "uv":
        environment.manage(
            "install", *(fake_wheel(tmp_path, name, "2.0") for name in ("einops", "numpy"))
        )
    return environment


DETECTORS = """
    import importlib.util, torch
    from importlib import metadata
    torch.cuda.is_available = lambda: True
    from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available
    import flash_attn, flash_attention, oneflash
    assert "site-packages" in oneflash.__file__
    assert metadata.version("flash-attn") == metadata.version("flash_attn") == "2.8.3"
    assert (flash_attn.flash_attn_func(*torch.ones(3, 1, 4, 2, 8)) == 1).all()
    has_fa3 = importlib.util.find_spec("flash_attn_interface") is not None
    print("seen:", is_flash_attn_2_available(), is_flash_attn_3_available(), has_fa3)
"""


def test_the_wheel_serves_any_python(wheels):
    (wheel,) = wheels.glob("oneflash-*-py3-none-*.whl")
    tops = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"oneflash", "oneflash.pth"}


def test_the_fa3_alias_lands_beside_oneflash(wheels):
    """Fedora and Red Hat keep purelib and platlib in different folders."""

    def roots():
        for wheel in (*wheels.glob("oneflash-*"), *wheels.glob("flash_attn_3-*")):
            with zipfile.ZipFile(wheel) as archive:
                (name,) = (name for name in archive.namelist() if name.endswith("-info/WHEEL"))
                yield email.message_from_bytes(archive.read(name))["Root-Is-Purelib"]

    assert list(roots()) == ["false", "false"]


@pytest.mark.skipif("ONEFLASH_TEST_WHEEL" in os.environ, reason="builds from the checkout")
@pytest.mark.parametrize("environment", ["pip"], indirect=True)
def test_an_editable_install(environment):
    unoptimised = "-Ccmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0"  # builds sooner
    environment.manage("install", *FOR_THE_CPU, unoptimised, "--editable", ROOT)
    environment.run(f"""
        import flash_attn, torch
        assert flash_attn.__file__.startswith({str(ROOT)!r})
        assert (flash_attn.flash_attn_func(*torch.ones(3, 1, 4, 2, 8)) == 1).all()
    """)


def test_install_opt_in_and_remove(environment, wheels):
    before = environment.files()
    environment.manage("install", environment.wheel)
    assert "seen: True False False" in environment.run(DETECTORS)
    # With nvidia-smi on the path, a wheel for the CPU alone would be a problem.
    doctor = run(environment.python.with_name("oneflash"), "doctor", env={**CLEAN, "PATH": ""})
    assert "No problems" in doctor

    app = fake_wheel(environment.folder, "app", "1", "Requires-Dist: flash-attn==2.8.3\n")
    needs_alias = environment.installer == "uv"
    environment.manage("install", app, *["--find-links", wheels] * needs_alias)
    environment.manage("install", *wheels.glob("flash_attn_3-*"))
    assert "seen: True True True" in environment.run(DETECTORS)

    environment.manage(
        "uninstall", "app", "flash_attn_3", *["flash_attn"] * needs_alias, "oneflash"
    )
    assert environment.files() == before


def test_beside_a_real_flash_attn(environment):
    real = {"flash_attn/__init__.py": "real = True\n", "flash_attn/cute/__init__.py": ""}
    environment.manage("install", fake_wheel(environment.folder, "flash_attn", "2.7.4", files=real))
    before = environment.files()
    environment.manage("install", environment.wheel)
    environment.run("""
        import flash_attn, oneflash, pytest
        assert flash_attn.real
        with pytest.raises(RuntimeError, match="too late"):
            oneflash.activate("fa2")
    """)
    environment.run("""
        import oneflash
        oneflash.activate("fa2")
        import flash_attn.cute
        assert flash_attn.__version__ == "2.8.3"
    """)
    environment.manage("uninstall", "oneflash")
    assert environment.files() == before
    environment.run("import flash_attn; assert flash_attn.real")
