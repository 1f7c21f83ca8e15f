"""What a model's source says about its attention.

A model's eager attention defines what is right. oneflash can stand in for it if the model looks its
attention function up in transformers' registry, and asks nothing of it that we do not know.
"""

from __future__ import annotations

import ast
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_USUAL_NAME = "attention_interface"  # of the function that was looked up there
_POSITIONAL_ARGUMENTS = 5  # module, query, key, value and mask
# What an eager function may read from its module, since its arguments say the same.
_KNOWN_ATTRIBUTES = frozenset(("training", "num_key_value_groups", "head_dim", "sinks"))


class Habits(NamedTuple):
    """Of all the models that have been loaded with one class of config."""

    # Bools, or None for plain causal attention. Otherwise "eager"'s, which every model takes.
    takes_sdpa_masks: bool
    # The values of their layers' is_causal, with None for one that follows a setting. Without a
    # mask the flag decides, yet it can disagree with the mask, which eager obeys.
    flags: frozenset[bool | None]


habits: dict[type, Habits] = {}


class _Source(NamedTuple):
    definitions: dict[str, ast.AST]  # at the top level, by name
    uses_registry: bool
    names_tested: frozenset[str]  # the implementations that it treats apart from others
    flags: frozenset[bool | None]
    reworks_masks: bool


def _is_implementation(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "_attn_implementation"


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        yield from ast.walk(node)


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _strings(node: ast.AST) -> set[str]:
    constants = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
    return {value for value in constants if isinstance(value, str)}


def _reworks_mask(function: ast.FunctionDef) -> bool:
    """Whether it gives its attention a mask of its own making. That cannot stand for causal."""
    masks, assigned = [], set()
    for node in ast.walk(function):
        if isinstance(node, ast.Assign) and not isinstance(node.value, ast.Name):
            assigned |= _names(node.targets[0])
        elif isinstance(node, ast.AugAssign):
            assigned |= _names(node.target)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == _USUAL_NAME:
            masks += node.args[_POSITIONAL_ARGUMENTS - 1 : _POSITIONAL_ARGUMENTS]
            masks += [each.value for each in node.keywords if each.arg == "attention_mask"]
    return any(isinstance(mask, ast.Call) or _names(mask) & assigned for mask in masks)


@functools.lru_cache(8)
def _read(module: str) -> _Source | None:
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module]))
    except (KeyError, OSError, TypeError, SyntaxError):  # as in a notebook
        return None
    definitions: dict[str, ast.AST] = {}
    for node in tree.body:
        if isinstance(node, (ast.ClassDef, ast.FunctionDef)):
            definitions[node.name] = node
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            definitions[node.targets[0].id] = node
    names, tested, flags, reworks_masks = set(), set(), set(), False
    for each in ast.walk(tree):
        if isinstance(each, ast.Name):
            names.add(each.id)
        elif isinstance(each, ast.Compare) and _is_implementation(each.left):
            tested |= _strings(each)
        elif isinstance(each, ast.Assign) and getattr(each.targets[0], "attr", "") == "is_causal":
            flags.add(bool(each.value.value) if isinstance(each.value, ast.Constant) else None)
        elif isinstance(each, ast.FunctionDef) and each.name == "forward":
            reworks_masks |= _reworks_mask(each)
    if "is_flash_attention_requested" in names:
        tested.add("flash_attention_2")
    return _Source(
        definitions, _REGISTRY in names, frozenset(tested), frozenset(flags), reworks_masks
    )


def _reachable(module: str, source: _Source, start: str) -> list[ast.AST]:
    """The definitions that `start` uses. Other models are left to their own examination."""
    found, waiting = {}, [start]
    while waiting:
        name = waiting.pop()
        value = getattr(sys.modules[module], name, None)
        is_other = name != start and isinstance(value, type) and issubclass(value, PreTrainedModel)
        if name in source.definitions and name not in found and not is_other:
            found[name] = source.definitions[name]
            waiting += _names(found[name])
    return list(found.values())


def _reads_of_eager(function: ast.FunctionDef) -> Iterator[str]:
    """The keywords that it uses, and as "module.name" the attributes that we do not know."""
    arguments = [each.arg for each in (*function.args.args, *function.args.kwonlyargs)]
    yield from arguments[_POSITIONAL_ARGUMENTS:]
    rest = function.args.kwarg.arg if function.args.kwarg else None
    for node in _walk(function.body):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            if node.value.id in arguments[:1] and node.attr not in _KNOWN_ATTRIBUTES:
                yield f"module.{node.attr}"
        elif isinstance(node, ast.Call) and rest in _names(node.func):
            yield from _strings(node)
        elif isinstance(node, ast.Subscript) and rest in _names(node.value):
            yield from _strings(node.slice)


def _asked_of_attention(definitions: list[ast.AST]) -> set[str]:
    """The keywords that the code gives its attention function, and what its eager one reads."""
    nodes = list(_walk(definitions))
    functions = {_USUAL_NAME}
    for node in nodes:
        if isinstance(node, ast.Assign) and _REGISTRY in _names(node.value):
            functions |= _names(node.targets[0])
        elif isinstance(node, ast.AnnAssign) and _REGISTRY in _names(node):
            functions |= _names(node.target)
    asked: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Call) and _names(node.func) & functions:
            asked.update(keyword.arg for keyword in node.keywords if keyword.arg)
        elif isinstance(node, ast.FunctionDef) and node.name.endswith("eager_attention_forward"):
            asked.update(_reads_of_eager(node))
    return asked


@functools.cache
def _obstacle_in(module: str, name: str, known_keywords: frozenset[str]) -> str | None:
    source = _read(module)
    if source is None:
        return None
    definitions = _reachable(module, source, name)
    classes = [each.name for each in definitions if isinstance(each, ast.ClassDef)]
    if not source.uses_registry and (own := [each for each in classes if "Attention" in each]):
        return f"{own[0]} does its own attention"
    for node in _walk(definitions):
        is_lookup = isinstance(node, ast.Subscript) and _is_implementation(node.slice)
        if is_lookup and _REGISTRY not in _names(node):
            return "it chooses its attention from a table of its own"
    if unknown := _asked_of_attention(definitions).difference(known_keywords):
        return f"its attention uses {', '.join(sorted(unknown))}, which oneflash does not know"
    return None


@functools.cache
def _habits_of(model: type[Any], classes: tuple[type, ...]) -> Habits:
    sources = [source for each in classes if (source := _read(each.__module__))]
    tested = {name for source in sources for name in source.names_tested}
    # gpt-oss refuses "sdpa" only for its sinks. Code that is the same for flash attention copes
    # with a mask of None, and does no arithmetic on one.
    is_same_for_flash = model._supports_flash_attn and not any("flash" in name for name in tested)
    is_special = "sdpa" in tested or any(source.reworks_masks for source in sources)
    return Habits(
        bool(model._supports_sdpa or is_same_for_flash) and not is_special,
        frozenset(flag for source in sources for flag in source.flags),
    )


def examine(model: Any, known_keywords: frozenset[str]) -> str | None:
    """Notes the model's habits. Returns the reason, if oneflash cannot serve it."""
    classes = tuple(each for each in type(model).__mro__ if PreTrainedModel in each.__mro__[1:])
    kind, found = type(model.config), _habits_of(model.__class__, classes)
    known = habits.get(kind, found)
    habits[kind] = Habits(
        found.takes_sdpa_masks and known.takes_sdpa_masks, found.flags | known.flags
    )
    for each in classes:
        if obstacle := _obstacle_in(each.__module__, each.__name__, known_keywords):
            return obstacle
    return None


@torch.compiler.assume_constant_result
def uses_keyword(module: str, layer: str, keyword: str) -> bool:
    """Whether a layer's attention may depend on it. If its code cannot be read, it may."""
    asked = _asked_by(module, layer)
    return asked is None or keyword in asked


@functools.cache
def _asked_by(module: str, name: str) -> frozenset[str] | None:
    layer = getattr(sys.modules.get(module), name, object)
    for each in layer.__mro__:
        source = _read(each.__module__) if "forward" in vars(each) else None
        if source and source.uses_registry and each.__name__ in source.definitions:
            definitions = _reachable(each.__module__, source, each.__name__)
            return frozenset(_asked_of_attention(definitions))
    return None
