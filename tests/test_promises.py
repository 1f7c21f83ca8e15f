"""What has been released keeps working: Python signatures, the command's flags, the C ABI.

public_interface.txt only ever gains lines.
"""

import argparse
import importlib.util
import inspect
import os
import re
import shutil
import sys
from struct import calcsize

import pytest
from programs import ROOT, run, run_python

import oneflash
from flash_attention import FlashAttention
from oneflash import _abi, _cli, _fields

FROZEN, CURRENT = ROOT / "tests" / "abi", ROOT / "include"
HAS_JAX = importlib.util.find_spec("jax") is not None
needs_c = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs cc, on Linux"
)


def python_lines(name, thing):
    yield name
    if inspect.ismodule(thing) or inspect.isclass(thing):
        members = getattr(thing, "__all__", None) or [
            each for each in vars(thing) if each[0] != "_"
        ]
        for member in members:
            yield from python_lines(f"{name}.{member}", getattr(thing, member))
    if thing is FlashAttention or inspect.isfunction(thing) or inspect.ismethod(thing):
        for index, each in enumerate(inspect.signature(thing).parameters.values()):
            place = "" if each.kind is each.KEYWORD_ONLY else f"{index}:"
            default = "" if each.default is each.empty else f"={each.default!r}"
            yield f"{name} {place}{each.name}{default}"


def command_lines(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from command_lines(f"{name} {word}", inner)
        yield from (f"{name} {flag}" for flag in action.option_strings)


def present_interface():
    yield from python_lines("oneflash", oneflash)
    if HAS_JAX:
        yield from python_lines("oneflash.jax", importlib.import_module("oneflash.jax"))
    yield from python_lines("flash_attention.FlashAttention", FlashAttention)
    yield from command_lines("$ oneflash", _cli.make_parser())


def test_the_python_and_command_line_interface():
    promised = set((ROOT / "tests" / "public_interface.txt").read_text().splitlines())
    promised = {line for line in promised if HAS_JAX or not line.startswith("oneflash.jax")}
    present = set(present_interface())
    assert not promised - present, "these were promised, and are gone or changed"
    assert not present - promised, "these are new: add them to public_interface.txt"


def c_facts(names_from, compiled_against, folder):
    """The offset and size of each struct member, and each constant's value."""
    header = re.sub(r"/\*.*?\*/", "", (names_from / "oneflash.h").read_text(), flags=re.S)
    facts = {name: name for name in re.findall(r"(ONEFLASH_\w+) =", header)}
    for struct, body in re.findall(r"typedef struct (\w+) {(.*?)}", header, flags=re.S):
        facts[struct] = f"sizeof({struct})"
        for member in re.findall(r"(\w+)(?:\[\d+\]|\)\(.*\))?;", body):
            facts[f"{struct}.{member}"] = f"offsetof({struct}, {member})"
            facts[f"size of {struct}.{member}"] = f"sizeof((({struct}*)0)->{member})"
    prints = "".join(f'printf("%d\\n", (int)({code}));' for code in facts.values())
    source = (
        f'#include <stddef.h>\n#include <stdio.h>\n#include "oneflash.h"\nint main() {{{prints}}}'
    )
    run("cc", "-I", compiled_against, "-o", folder / "facts", "-x", "c", "-", input=source)
    return dict(zip(facts, map(int, run(folder / "facts").split())))


@needs_c
def test_c_structs_only_grow_at_their_ends(tmp_path):
    then, now = c_facts(FROZEN, FROZEN, tmp_path), c_facts(FROZEN, CURRENT, tmp_path)
    for struct in ("attention", "merge_args", "dropout_args", "plan"):
        assert now.pop(f"oneflash_{struct}") >= then.pop(f"oneflash_{struct}")
    assert len(then) > 150
    assert now == then


@needs_c
def test_the_binding_agrees_with_the_header(tmp_path):
    facts = c_facts(CURRENT, CURRENT, tmp_path)
    for struct, layout in dict(
        attention=_fields.ATTENTION, merge_args=_fields.MERGE, dropout_args=_fields.DROPOUT
    ).items():
        assert layout.size == facts[f"oneflash_{struct}"]
        members = {name for name in facts if name.startswith(f"oneflash_{struct}.")}
        assert layout.offsets == {name.partition(".")[2]: facts[name] for name in members}
        for name, field in layout.fields.items():
            assert calcsize("=" + field.code) == facts[f"size of oneflash_{struct}.{name}"]
    assert facts["oneflash_plan"] == _abi.PLAN.size
    shared = [name for name in vars(_abi) if f"ONEFLASH_{name}" in facts]
    assert len(shared) >= 14
    assert all(getattr(_abi, name) == facts[f"ONEFLASH_{name}"] for name in shared)


@needs_c
def test_a_program_of_the_first_release_still_runs(tmp_path):
    program, library = tmp_path / "program", _abi.LIBRARY_PATH
    run("cc", "-std=c99", "-o", program, FROZEN / "program.c", library, "-lm")
    for name in ("liboneflash.so", "liboneflash.so.0"):  # that of a wheel, and of a CMake build
        (tmp_path / name).symlink_to(library)
    assert run(program, env=dict(os.environ, LD_LIBRARY_PATH=str(tmp_path))) == ""


def test_appended_fields_need_only_the_table_and_the_signature(tmp_path):
    """A scalar after a tensor, as the header may append them, reaches the struct by each route."""
    package = tmp_path / "oneflash"
    shutil.copytree(os.path.dirname(oneflash.__file__), package)
    rows = 'APPENDED += [Field("odd", "i"), *_tensors("gates"), Field("shift", "d", "float")]\n'
    for name, old, new in (
        ("_fields.py", "class Layout:", rows + "class Layout:"),
        ("_attention.py", "    softcap: float", "    shift: float = 0.0,\n    softcap: float"),
        ("_attention.py", "softcap=softcap,", "softcap=softcap, shift=shift,"),
    ):
        (package / name).write_text((package / name).read_text().replace(old, new))
    script = f"""
        import struct, torch, oneflash
        from oneflash import _abi, _fields
        from oneflash._torch.schemas import FORWARD
        assert _fields.ATTENTION.offsets["shift"] == {_fields.ATTENTION.size + 8 + 80}
        schema = str(torch.ops.oneflash.forward.default._schema)
        assert "float dropout, " in schema and "Tensor? gates=None, float shift=0" in schema
        calls, x = [], torch.ones(1, 2, 2, 8)
        _abi.library.oneflash_forward = lambda call: calls.append(call) or 0
        oneflash.attention(x, x, x, shift=1.5)
        oneflash.attention(x.numpy(), x.numpy(), x.numpy(), shift=2.5)
        oneflash.attention(x._neg_view(), x, x, shift=3.5)  # which goes through the operator
        torch.ops.oneflash.forward(x, x, x, *[None] * 24, False, 0, 0, 0.0, -1, -1, 0, 0.0, 0.0)
        assert [struct.unpack("d", call[-8:])[0] for call in calls] == [1.5, 2.5, 3.5, 0.0]
    """
    paths = dict(PYTHONPATH=str(tmp_path), ONEFLASH_LIBRARY=str(_abi.LIBRARY_PATH))
    run_python(script, env={**os.environ, **paths})
