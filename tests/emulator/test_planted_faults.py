"""Faults planted in copies of the kernels' source must fail, and for the right reason."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from checks import FP16, check
from emulation import BUILD, activate, launched_by, needs_emulator

from oneflash import _abi

pytestmark = needs_emulator

SOURCE = Path(__file__).parents[2] / "src"
WRONG = "are wrong"

# The back end, a header, a pattern in it, its replacement, and what the failure must say.
FAULTS = {
    "wrong barrier parity": (
        "sm90", "tile/pipeline.h", r"return lap \^ 1;", "return lap;",
        r"deadlock:(\s+warp \d+ waits for .*)+",
    ),
    "missing wgmma wait": (
        "sm90", "tile/async_registers.cuh", r"ptx::wgmma_wait<kPending>\(\);",
        "if (kPending == 0) ptx::wgmma_wait<0>();", WRONG,
    ),
    "missing wait for earlier kernels": (
        "sm90", "sm90/roles.cuh", r"!params.runs_beside", "false",
        "global memory before the wait for earlier kernels",
    ),
    "wrong descriptor stride": (
        "sm90", "tile/swizzle.h", r"8 \* kPanelWidth / 16", "4 * kPanelWidth / 16", WRONG,
    ),
    "store one row too far": (
        "mma", "blockwise/results.cuh", r"own.exists \?", "own.token <= span.length ?",
        r"out-of-bounds write of \d+ bytes at offset \d+ of out",
    ),
    "missing copy wait": ("mma", "blockwise/engine.cuh", r"ptx::copy_wait<.*>\(\);", "", WRONG),
    "missing block barrier": ("mma", "blockwise/engine.cuh", r"ptx::sync_block\(\);", "", WRONG),
    "shared memory overrun": (
        "mma", "blockwise/engine.cuh", r"\.tiles \+ offset;", ".tiles + offset + 1024;",
        r"out-of-bounds write .* of shared memory",
    ),
    "misaligned vector store": (
        "mma", "tile/fragment.cuh", r"Words4\*>\(row \+ column\)", "Words4*>(row + column + 2)",
        "misaligned",
    ),
}  # fmt: skip


def compile_with_overlay(kernel, overlay):
    """Builds the kernel as the emulator's build does, but with the headers in `overlay` first."""
    commands = json.loads((BUILD.parents[1] / "compile_commands.json").read_text())
    (entry,) = (each for each in commands if each["file"].endswith(f"/{kernel}.cu"))
    compiler, *flags = shlex.split(entry["command"])
    flags[flags.index("-o") + 1] = str(overlay / "kernel.o")
    subprocess.run([compiler, f"-I{overlay}", *flags], check=True, cwd=entry["directory"])
    module = overlay / "kernel.so"
    link = [compiler, "-shared", "-o", module, overlay / "kernel.o", _abi.LIBRARY_PATH]
    subprocess.run(link, check=True)
    return module


def assert_caught(call, family, overlay, header, pattern, replacement, symptom):
    (kernel,) = (name for name in launched_by(call) if re.match(family, name))
    text, count = re.subn(pattern, replacement, (SOURCE / "kernels" / header).read_text())
    assert count, f"{header} has changed: plant the fault anew"
    copy = overlay / "kernels" / header
    copy.parent.mkdir(parents=True)
    copy.write_text(text)

    replace = _abi.library.oneflash_emulator_replace
    assert replace(kernel.encode(), bytes(compile_with_overlay(kernel, overlay))) == 0
    try:
        with pytest.raises((AssertionError, RuntimeError), match=symptom):
            call()
    finally:
        replace(kernel.encode(), None)


@pytest.mark.parametrize("name", FAULTS)
def test_is_caught(name, tmp_path, monkeypatch):
    backend, *fault = FAULTS[name]
    inputs = activate(backend, 90, monkeypatch).qkv(1, 150, 300, 1, 1, 64, dtype=FP16)
    assert_caught(lambda: check(*inputs, backward=False), f"{backend}_forward", tmp_path, *fault)


def test_a_block_that_ends_before_its_cluster_is_caught(tmp_path, monkeypatch):
    inputs = activate("sm90", 90, monkeypatch).qkv(1, 64, 128, 1, 1, 256, dtype=FP16)
    fault = "sm90/roles.cuh", r"if \(kSpec.paired\) ptx::sync_cluster\(\);", "", "which has ended"

    def call():
        for seed in range(20):  # the first block must be the quicker
            monkeypatch.setenv("ONEFLASH_EMULATOR_SEED", str(seed))
            check(*inputs)

    assert_caught(call, "sm90_backward.*_p1", tmp_path, *fault)


def test_a_combine_that_waits_too_late_is_caught(tmp_path, monkeypatch):
    inputs = activate("sm90", 90, monkeypatch).qkv(1, 60, 3000, 1, 1, 64, dtype=FP16)
    wait = r"ptx::pdl_wait\(\);(?=\s+Strip whole)"
    fault = "common/combine.cuh", wait, "", "what an earlier kernel writes"
    assert_caught(lambda: check(*inputs, backward=False), "combine", tmp_path, *fault)
