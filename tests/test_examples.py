"""The programs in examples/, and the Python blocks of the README and the docs."""

import os
import re
import runpy
import sys

import pytest
from programs import ROOT, run, run_python

EXAMPLES = ROOT / "examples"
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


def test_demo():
    assert "(ok)" in run(sys.executable, EXAMPLES / "demo.py")


def test_demo_uses_the_cpu_beside_a_gpu_that_the_build_lacks():
    text = run_python(f"""
        import runpy, torch
        torch.cuda.is_available = lambda: True
        torch.Tensor.cuda = lambda x: x
        from oneflash import UnsupportedError
        from oneflash._torch.arrays import TORCH
        def refuse(array):
            raise UnsupportedError("no GPU code")
        TORCH.device = refuse
        runpy.run_path({str(EXAMPLES / "demo.py")!r}, run_name="__main__")
    """)
    assert re.search(r"The GPU is not used: no GPU code\n.* on the CPU\n", text)


@pytest.mark.per_device
@pytest.mark.large
@pytest.mark.timeout(240)
def test_train_gpt_follows_torch(target):
    text = run(sys.executable, EXAMPLES / "train_gpt.py", "--device", target.device, "--steps", 30)
    assert_learns(text)


@pytest.mark.per_device
@pytest.mark.large
@pytest.mark.timeout(240)
def test_generate_agrees_with_the_stored_matrix(target):
    assert re.search(
        r"^ +16384 ", run(sys.executable, EXAMPLES / "generate.py", "--device", target.device), re.M
    )


def assert_learns(text):
    losses = [float(line.split()[1]) for line in text.splitlines() if re.match(r" +\d+ ", line)]
    assert losses[-1] < 0.7 * losses[0]


@pytest.fixture
def run_here(monkeypatch, capsys):
    """Spares a new process's imports."""

    def output_of(example, *arguments):
        monkeypatch.setattr(sys, "argv", [example, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / example), run_name="__main__")
        return capsys.readouterr().out

    return output_of


@pytest.mark.per_device
@pytest.mark.large
@pytest.mark.timeout(240)
def test_meanflow_learns(target, run_here):
    assert_learns(run_here("meanflow.py", "--device", target.device, "--steps", 20))


@pytest.mark.per_device
@pytest.mark.large
@pytest.mark.timeout(240)
def test_train_flax_learns(target, run_here):
    jax = pytest.importorskip("jax_support").jax
    pytest.importorskip("flax")
    with jax.default_device(jax.devices(target.device)[0]):
        assert_learns(run_here("train_flax.py", "--steps", 10, "--width", 64, "--context", 32))


def test_llama_step():
    pytest.importorskip("transformers")
    assert "\noneflash " in run(sys.executable, EXAMPLES / "llama_step.py", "--device", "cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_long_context_under_torchrun(tmp_path):
    # With port 0 torchrun picks a free one and holds it, so no other process can take it first.
    meeting = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    launcher = ("-m", "torch.distributed.run", *meeting, "--log-dir", tmp_path)
    environment = dict(os.environ, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    text = run(
        sys.executable,
        *launcher,
        "--nproc-per-node=2",
        EXAMPLES / "long_context.py",
        env=environment,
    )
    assert "ring: 2 ranks" in text
    assert "heads: 2 ranks" in text


@pytest.mark.parametrize("page", PAGES, ids=[page.name for page in PAGES])
def test_the_docs_examples_run(page):
    if page.name == "jax.md":
        pytest.importorskip("jax_support")
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), flags=re.S | re.M)
    run_python("import oneflash; oneflash.activate('fa2')\n" + "\n".join(blocks))
