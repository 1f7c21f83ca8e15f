"""The wheel in fresh environments, outside the checkout, with pip and with uv.

The environments borrow torch and transformers from the one that runs the tests.
"""

import email
import importlib.metadata
import os
import re
import shutil
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from programs import ROOT, run, run_python

pytestmark = [
    pytest.mark.install,
    pytest.mark.timeout(900),
    pytest.mark.xdist_group("install"),  # so that only one worker builds the wheel
    pytest.mark.skipif(sys.platform == "win32", reason="expects a POSIX environment's layout"),
]

CLEAN = {
    key: text
    for key, text in os.environ.items()
    if not key.startswith(("PYTHON", "ONEFLASH", "UV_"))
} | {"CUDA_VISIBLE_DEVICES": ""}  # the wheel is for the CPU alone


FOR_THE_CPU = (
    "--no-deps",
    "--no-build-isolation",
    "-Ccmake.define.ONEFLASH_CUDA_ARCHITECTURES=none",
    "-Ccmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0",  # builds sooner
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
        borrowed = filter(None, map(find_spec, ("torch", "PyInstaller")))
        folders = {str(Path(spec.origin).parents[1]) for spec in borrowed}
        (self.site / "zz_borrowed.pth").write_text("\n".join(sorted(folders)))
        (self.wheel,) = wheels.glob("oneflash-*")

    def manage(self, verb, *words, index=None, status=0):
        """`index` is a folder that plays the public index."""
        if self.installer == "uv":
            command = ("uv", "--no-config", "pip", verb, "--python", self.python, "--offline")
        else:
            command = ("pip", "--isolated", "--python", self.python, verb)
            command += ("--yes",) * (verb == "uninstall")
        if verb == "install":
            command += ("--index-url", index.as_uri()) if index else ("--no-index",)
        return run(sys.executable, "-m", *command, *words, env=CLEAN, status=status)

    def command(self, *words, status=0):
        # With nvidia-smi on the path, a wheel for the CPU alone would be a problem.
        program = self.python.with_name("oneflash")
        return run(program, *words, env={**CLEAN, "PATH": ""}, status=status)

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


VISIBLE = """
    from importlib import metadata, util
    modules = ("flash_attn", "flash_attn_2_cuda", "flash_attn_interface", "flash_attn_3")
    found = {f"{each.metadata['Name']}=={each.version}" for each in metadata.distributions()}
    print(*filter(util.find_spec, modules), *sorted(x for x in found if x.startswith("flash_attn")))
"""
FA2_VISIBLE = "flash_attn flash_attn_2_cuda flash_attn==2.8.3\n"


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
    environment.manage("install", *FOR_THE_CPU, "--editable", ROOT)
    environment.run(f"""
        import flash_attn, torch
        assert flash_attn.__file__.startswith({str(ROOT)!r})
        assert (flash_attn.flash_attn_func(*torch.ones(3, 1, 4, 2, 8)) == 1).all()
    """)
    environment.command("aliases", "off")
    assert environment.run(VISIBLE) == "\n"


def test_install_opt_in_and_remove(environment, wheels):
    before = environment.files()
    environment.manage("install", environment.wheel)
    assert "seen: True False False" in environment.run(DETECTORS)
    doctor = environment.command("doctor")
    assert "No problems" in doctor
    assert "oneflash aliases off" in doctor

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


def real_flash_attn(folder, version):
    files = {"flash_attn/__init__.py": f"real = {version!r}\n"}
    return fake_wheel(folder, "flash_attn", version, files=files)


def test_a_real_flash_attn_comes_and_goes(environment):
    environment.manage("install", environment.wheel)
    before = environment.files()
    for version in ("2.7.4", "2.8.3+cu12torch2.11"):
        environment.manage("install", real_flash_attn(environment.folder, version))
        environment.run(f"import flash_attn; assert flash_attn.real == {version!r}")
    for _ in ("the real one", "then there is only ours, which stays"):
        environment.manage("uninstall", "flash-attn")
        assert environment.files() == before
    assert environment.run(VISIBLE) == FA2_VISIBLE


def test_the_aliases_switch_off_and_on(environment, wheels):
    def contents():
        return {path: path.read_bytes() for path in environment.files()}

    empty = environment.files()
    environment.manage(
        "install", environment.wheel, *wheels.glob("flash_attn_*"), *wheels.glob("*-2.8.3-*")
    )
    installed, visible = contents(), environment.run(VISIBLE)
    assert "flash_attn_interface" in visible
    assert "flash_attn_4" in visible
    assert re.search("flash_attn.cute +oneflash", environment.command("doctor"))
    elsewhere = environment.folder / "linked.pth"  # as in uv's cache
    os.link(environment.site / "oneflash.pth", elsewhere)
    for _ in range(2):
        assert "are off" in environment.command("aliases", "off")
    assert environment.run(VISIBLE) == "\n"
    assert elsewhere.read_bytes() == installed[environment.site / "oneflash.pth"]
    assert "`oneflash aliases on` restores them" in environment.command("doctor")
    assert "are on" in environment.command("aliases", "on")
    assert (contents(), environment.run(VISIBLE)) == (installed, visible)

    environment.command("aliases", "off")
    environment.manage("install", real_flash_attn(environment.folder, "2.8.3"))
    real = {path: text for path, text in contents().items() if path.parent.name[:6] == "flash_"}
    environment.command("aliases", "on")
    environment.command("aliases", "off")
    environment.run("import flash_attn; assert flash_attn.real")
    assert real.items() <= contents().items()
    environment.manage("uninstall", "oneflash", "flash-attn")
    assert environment.files() == empty


def make_index(folder, files):
    for file in files:
        project = folder / file.name.partition("-")[0].replace("_", "-")
        project.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, project)
        with (project / "index.html").open("a") as page:
            print(f'<a href="{file.name}">{file.name}</a>', file=page)
    return folder


def test_a_project_that_requires_flash_attn_and_its_frozen_copy(environment, wheels):
    """By the commands in docs/drop-in.md. The public index has later versions, as source alone."""
    folder = environment.folder
    sources = [folder / f"flash_attn-{version}.tar.gz" for version in ("2.8.3", "2.8.3.post2")]
    for source in sources:
        source.write_text("building this fails")
    app = fake_wheel(folder, "app", "1", "Requires-Dist: flash-attn>=2.6\n")
    public = make_index(folder / "public", [app, *sources])
    site = ("--find-links", wheels)
    routes = [("oneflash", "flash-attn==2.8.3", "app", *site), ("oneflash", "app", *site)]
    if environment.installer == "uv":
        ours = make_index(folder / "simple", wheels.glob("*.whl"))
        routes.append(("oneflash", "app", "--index", ours.as_uri()))
    for route in routes:
        environment.manage("install", *route, index=public)
        assert environment.run(VISIBLE).startswith(FA2_VISIBLE.strip())
        environment.manage("uninstall", "app", "flash-attn", "oneflash")

    environment.manage("install", "oneflash", *site)
    frozen = environment.manage("freeze").splitlines()
    ours = [line for line in frozen if line.startswith(("oneflash", "flash"))]
    (folder / "frozen.txt").write_text("\n".join(ours))
    environment.manage("uninstall", "oneflash")
    environment.manage("install", "-r", folder / "frozen.txt", *site, index=public)
    assert environment.run(VISIBLE) == FA2_VISIBLE


FROZEN_PROGRAM = """
import importlib.metadata, importlib.util, numpy, oneflash
print(oneflash.attention(*numpy.ones((3, 1, 4, 2, 8), "float32")).sum())
print(importlib.metadata.version("flash-attn"), bool(importlib.util.find_spec("flash_attn")))
oneflash.activate("fa3")
print(importlib.metadata.version("flash-attn-3"), bool(importlib.util.find_spec("flash_attn_3")))
"""


@pytest.mark.parametrize("environment", ["pip"], indirect=True)
def test_a_pyinstaller_program(environment):
    """Without torch, which takes minutes to collect."""
    pytest.importorskip("PyInstaller")
    environment.manage("install", environment.wheel)
    (environment.folder / "program.py").write_text(FROZEN_PROGRAM)
    left_out = ("torch", "transformers", "jax", "cupy", "einops", "setuptools", "ml_dtypes")
    options = [f"--exclude-module={name}" for name in left_out]
    here = dict(env=CLEAN, cwd=environment.folder)
    run(environment.python, "-m", "PyInstaller", *options, "program.py", **here)
    environment.manage("uninstall", "oneflash")
    printed = run(environment.folder / "dist/program/program", **here)
    assert printed == "64.0\n2.8.3 True\n3.0.0 True\n"
