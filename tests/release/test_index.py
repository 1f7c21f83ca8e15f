"""pip and uv install a finished release from its site, served on loopback."""

import os
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest
import uv
from pages import Page

from release import catalogue, site, tools
from release.process import run

pytestmark = [pytest.mark.release, pytest.mark.timeout(1200)]

ALIASES_RUN = """
import torch, flash_attn, flash_attn_interface
qkv = torch.randn(3, 1, 70, 2, 32, requires_grad=True)
exact = torch.nn.functional.scaled_dot_product_attention(
    *qkv.double().transpose(2, 3), is_causal=True
).transpose(1, 2)
(exact_gradient,) = torch.autograd.grad(exact.square().sum(), qkv)
for module in (flash_attn, flash_attn_interface):
    assert "_aliases" in module.__file__
    out = module.flash_attn_func(*qkv, causal=True)
    torch.testing.assert_close(out, exact.float())
    (gradient,) = torch.autograd.grad(out.square().sum(), qkv)
    torch.testing.assert_close(gradient, exact_gradient, atol=1e-4, rtol=1e-4)
"""


class User:
    """Has a fresh environment and the landing page, and no compiler on the path."""

    def __init__(self, folder, dist, serve):
        self.site, self.prefix = folder / "site", folder / "env"
        self.url = serve(self.site)
        site.write([catalogue.from_folder(dist)], self.url, self.site)
        self.python = self.prefix / "bin/python"
        base = tools.TORCH_PYTHON.path()
        run(uv.find_uv_bin(), "venv", "--no-project", "--python", base, self.prefix)
        run(uv.find_uv_bin(), "pip", "install", "--python", self.python, "numpy", "einops")

    def line(self, ending):
        """The landing page's first command that holds `ending`."""
        return next(text for text in Page(self.site / "index.html").commands if ending in text)

    def type(self, line, status=0):
        program, *words = shlex.split(line)
        pip = (sys.executable, "-m", "pip", "--python", self.python)
        command = [*(pip if program == "pip" else [uv.find_uv_bin()]), *words]
        environment = {
            **os.environ,
            "PATH": str(self.prefix / "bin"),
            "VIRTUAL_ENV": str(self.prefix),
        }
        environment.update(PIP_NO_CACHE_DIR="1", UV_NO_CACHE="1")
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert bool(done.returncode) == bool(status), done.stdout + done.stderr
        return done.stdout + done.stderr

    def paths(self):
        own = (path for path in self.prefix.rglob("*") if "__pycache__" not in path.parts)
        return set(own) | set(self.prefix.rglob("oneflash*"))


@pytest.fixture
def user(tmp_path, dist, serve):
    yield User(tmp_path, dist, serve)
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("route", ["pip --find-links", "pip --index-url", "uv --index"])
def test_install_run_and_uninstall(user, route):
    before = user.paths()
    if route == "pip --index-url":
        line = f"pip install oneflash flash-attn==2.8.3 --index-url {user.url}/simple/"
    else:
        line = user.line(route.split()[1])
    user.type(f"{line} flash_attn_3")
    torch = tools.TORCH_PYTHON.prefix() / f"lib/python{tools.PYTHON_VERSION}/site-packages"
    run(user.python, "-c", ALIASES_RUN, env={"PYTHONPATH": str(torch)}, cwd=user.prefix)
    remove = "uv pip uninstall" if route.startswith("uv") else "pip uninstall --yes"
    user.type(f"{remove} oneflash flash-attn flash_attn_3")
    assert user.paths() == before


@pytest.mark.parametrize("route", ["x86_64.whl", "--find-links", "--index"])
def test_a_wheel_with_one_changed_byte_is_refused(user, route):
    (wheel,) = user.site.glob("files/*/oneflash-*manylinux*x86_64.whl")
    changed = bytearray(wheel.read_bytes())
    changed[10] ^= 1  # a member's time, so that only the hash can tell
    wheel.write_bytes(changed)
    assert zipfile.ZipFile(wheel).testzip() is None
    before = user.paths()
    assert "hash" in user.type(user.line(route), status=1).lower()
    assert user.paths() == before
