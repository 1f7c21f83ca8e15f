"""Every name that dependent code imports, with upstream's parameters first."""

import ast
import functools
import importlib
import inspect
from pathlib import Path

import pytest
import torch
from programs import run_python

SCOPE = dict(torch=torch, F=torch.nn.functional)


def upstream():
    module = None
    for line in Path(__file__).with_name("upstream_signatures.txt").read_text().splitlines():
        if line.startswith("["):
            module = line.strip("[]")
        elif line and not line.startswith("#"):
            name, _, rest = line.partition("(")
            arguments = ast.parse(f"def f({rest}: pass").body[0].args
            names = [argument.arg for argument in arguments.args]
            defaults = [eval(ast.unparse(default), SCOPE) for default in arguments.defaults]
            given = dict(zip(names[len(names) - len(defaults) :], defaults))
            modules = [module] + ["flash_attn_3." + module] * (module == "flash_attn_interface")
            for each in modules:
                yield pytest.param(each, name, names, given, id=f"{each}.{name}")


def parameters_of(function):
    """Names, and the defaults of those that have one."""
    if hasattr(function, "overloads"):
        arguments = function.default._schema.arguments
        defaults = {each.name: each.default_value for each in arguments if each.has_default_value()}
        return [each.name for each in arguments], defaults
    spec = inspect.getfullargspec(function)  # as ring-flash-attention does: it sees no wrappers
    defaults = dict(zip(reversed(spec.args), reversed(spec.defaults or ())))
    return [name for name in spec.args if name != "self"], defaults


@pytest.mark.parametrize(("module", "name", "names", "defaults"), list(upstream()))
def test_upstreams_parameters_are_a_prefix_of_ours(module, name, names, defaults):
    for registers_operators in ("flash_attn", "flash_attn_interface"):
        importlib.import_module(registers_operators)
    root = eval(module, SCOPE) if module.startswith("torch.") else importlib.import_module(module)
    our_names, our_defaults = parameters_of(functools.reduce(getattr, name.split("."), root))
    assert our_names[: len(names)] == names
    assert {key: our_defaults[key] for key in defaults} == defaults
    assert set(our_names[len(names) :]) <= set(our_defaults)


def test_versions_and_private_names():
    from importlib import metadata

    import flash_attn
    import flash_attn_2_cuda
    import flash_attn_3
    import flash_attn_config
    from flash_attn.bert_padding import rearrange

    assert flash_attn.__version__ == metadata.version("flash-attn") == "2.8.3"
    assert flash_attn_3.__version__ == metadata.version("flash-attn-3") == "3.0.0"
    assert flash_attn.flash_attn_interface.flash_attn_gpu is flash_attn_2_cuda
    assert not flash_attn_config.CONFIG["build_flags"]["FLASHATTENTION_DISABLE_BACKWARD"]
    assert rearrange.__module__.startswith("einops")


@pytest.mark.parametrize("name", ["models", "flash_attn_triton"])
def test_what_callers_guard_against_stays_missing(name):
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("flash_attn." + name)


def test_everything_imports_without_triton():
    run_python("""
        import importlib, pkgutil, sys, oneflash
        sys.modules["triton"] = None
        oneflash.activate("fa2", "fa3")
        import flash_attn, flash_attn_3._C
        for module in pkgutil.walk_packages(flash_attn.__path__, "flash_attn."):
            importlib.import_module(module.name)
        assert "flash_attn.ops.triton.rotary" in sys.modules
    """)
