"""What users stored with the first release opens, and gives the same results.

operator_schemas.txt only ever gains lines, and arguments with defaults at the ends of lines.
"""

import os
import pickle
import shutil
import subprocess
import sys

import pytest
import stored_by_first_release as stored
import torch
from programs import ROOT, run, run_python

from oneflash import _abi

FIRST_RELEASE = "f029638"


def described(arguments):
    return [
        (x.name, str(x.real_type), x.alias_info and x.alias_info.is_write, x.kwarg_only)
        for x in arguments
    ]


def test_operators_keep_their_released_schemas():
    lines = (ROOT / "tests" / "operator_schemas.txt").read_text().splitlines()
    released = {each.name: each for each in map(torch._C.parse_schema, lines)}
    present = {each.name: each for each in torch._C._jit_get_all_schemas()}
    for name, then in released.items():
        now, count = present[name], len(then.arguments)
        assert described(now.arguments[:count]) == described(then.arguments), name
        assert described(now.returns) == described(then.returns), name
        for old, new in zip(then.arguments, now.arguments):
            assert not old.has_default_value() or new.has_default_value(), name
            assert not old.has_default_value() or new.default_value == old.default_value, name
        assert all(each.has_default_value() for each in now.arguments[count:]), name
    ours = {name for name in present if name.startswith(("oneflash::", "flash_attn"))}
    unlisted = ours - set(released)
    assert not unlisted, "these are new: add them to operator_schemas.txt"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The first release's Python runs on today's library, which serves its structs too."""
    folder = tmp_path_factory.mktemp("stored")
    archive = ["git", "-C", ROOT, "archive", "-o", folder / "old.tar", FIRST_RELEASE, "python"]
    if not shutil.which("git") or subprocess.run(archive).returncode:
        pytest.skip(f"needs a git checkout whose history reaches {FIRST_RELEASE}")
    run("tar", "-xf", "old.tar", cwd=folder)
    environment = dict(PYTHONPATH=str(folder / "python"), ONEFLASH_LIBRARY=str(_abi.LIBRARY_PATH))
    printed = run(sys.executable, stored.__file__, folder, env={**os.environ, **environment})
    assert str(folder / "python" / "oneflash") in printed
    return folder


def assert_as_stored(folder, name, found):
    expected = torch.load(folder / "results.pt")[name]
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.skipif(not stored.EXPORTS, reason="these programs write, which needs a newer torch")
@pytest.mark.parametrize(
    "name,operators",
    [
        (
            "ours",
            "oneflash.forward oneflash.append_and_forward oneflash.merge oneflash.dropout_mask",
        ),
        (
            "upstreams",
            "flash_attn._flash_attn_forward flash_attn._flash_attn_varlen_forward "
            "oneflash.backward flash_attn._flash_attn_backward flash_attn_3._flash_attn_forward",
        ),
    ],
    ids=["ours", "flash-attn's"],
)
def test_an_exported_program(folder, name, operators):
    program = torch.export.load(folder / f"{name}.pt2")
    code = program.graph_module.print_readable(print_output=False)
    assert [each for each in operators.split() if each not in code] == []
    assert_as_stored(folder, name, stored.run_program(program.module()))


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_a_pickled_block_mask(folder, kind):
    mask = pickle.loads((folder / f"{kind}.pickle").read_bytes())
    assert mask.shape == (1, 1, 300, 300)
    assert_as_stored(folder, kind, stored.masked(mask))


def test_a_state_dict(folder):
    module = stored.FlashAttention(16, causal=True, learn_scale=True)
    module.load_state_dict(torch.load(folder / "state.pt"))
    assert_as_stored(folder, "state", stored.run_module(module))


def test_torch_knows_us_even_if_it_is_imported_second():
    run_python("""
        import oneflash, sys
        assert "torch" not in sys.modules
        import torch
        assert type(torch.__spec__.loader).__name__ == "SourceFileLoader"
        assert torch.ops.oneflash.forward.default
        from torch.utils.flop_counter import FlopCounterMode
        with FlopCounterMode(display=False) as counter:
            oneflash.attention(*torch.ones(3, 1, 4, 2, 8))
        assert counter.get_total_flops() == 1024
    """)
