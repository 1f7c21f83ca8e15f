"""oneflash doctor."""

import json
import os
import subprocess
import sys

import pytest
import torch
from programs import run

import oneflash
from oneflash import _cli, _doctor, _switch


def test_doctor(capsys, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: None)  # an nvidia-smi without a usable GPU
    assert _cli.main(["doctor", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["versions"]["oneflash"] == oneflash.__version__
    assert all(device["check"]["ok"] for device in found["devices"])
    assert len(found["devices"]) == 1 + torch.cuda.device_count()
    assert found["names"]["flash_attn"]["owner"] == "oneflash"


def test_doctor_reports_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr(oneflash, "attention", lambda q, k, v, **_: v)
    assert _cli.main(["doctor"]) == 1
    assert "Problem: A small call failed on cpu: largest error" in capsys.readouterr().out


def test_doctor_tries_jax(monkeypatch):
    ours = pytest.importorskip("oneflash.jax", exc_type=ImportError)
    assert _doctor.examine()["jax"]["checks"]["cpu"]["ok"]
    monkeypatch.setattr(ours, "attention", lambda q, k, v, **_: v)
    problem = "A small call through JAX failed on cpu: largest error"
    assert any(problem in text for text in _doctor.examine()["problems"])
    monkeypatch.setitem(sys.modules, "oneflash.jax", None)
    assert any("oneflash.jax cannot be used" in text for text in _doctor.examine()["notes"])


def test_doctor_advises_on_a_gpu_that_the_build_lacks():
    found = _doctor.examine()
    found["cuda"].update(architectures=[], devices=[{}])
    assert any(is_problem and "no GPU code" in text for is_problem, text in _doctor._advice(found))


def test_doctor_explains_a_broken_flash_attn_that_comes_first(tmp_path):
    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    text = run(
        sys.executable, "-m", "oneflash", "doctor", status=1, env=dict(os.environ, PYTHONPATH=path)
    )
    assert "is broken (ImportError: undefined symbol: _ZN3c10)" in text
    assert "pip uninstall flash-attn" in text


@pytest.mark.skipif(sys.platform == "win32", reason="Windows reports a closed pipe otherwise")
def test_a_reader_that_has_gone_causes_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        command = [sys.executable, "-m", "oneflash", "doctor"]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert "BrokenPipeError" not in done.stderr


def test_the_switch_without_an_installation(capsys, monkeypatch):
    monkeypatch.setattr(_switch, "_PATH_FILE", "absent.pth")
    assert _cli.main(["aliases", "off"]) == 1
    assert "has no absent.pth" in capsys.readouterr().err


def test_a_program_that_takes_flash_attn_for_a_gpu_is_told_why():
    code = "import flash_attn, torch; assert torch.ones(1).is_cuda"
    text = run(
        sys.executable,
        "-c",
        "import oneflash; oneflash.activate('fa2');" + code,
        status=1,
        env=dict(os.environ, CUDA_VISIBLE_DEVICES=""),
    )
    assert "run `oneflash aliases off`" in text.splitlines()[-1]
