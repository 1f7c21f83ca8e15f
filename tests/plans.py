"""Finds and forces the plans of calls."""

import contextlib
import ctypes

import pytest
from checks import check_cache, results_of

import oneflash
from oneflash import _abi


@contextlib.contextmanager
def candidate(number):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("ONEFLASH_CANDIDATE", str(number))
        yield


def plans_of(call):
    with oneflash.record_plans() as plans:
        call()
    return plans


@contextlib.contextmanager
def planning_only():
    """Calls are planned, but launch nothing."""
    result = ctypes.create_string_buffer(_abi.PLAN.pack(_abi.PLAN.size, 0, 0))
    get_plan = _abi.library.oneflash_get_plan
    with pytest.MonkeyPatch.context() as monkeypatch:
        for number, name in enumerate(("oneflash_forward", "oneflash_backward")):
            monkeypatch.setattr(
                _abi.library, name, lambda call, n=number: get_plan(call, n, result)
            )
        yield


def candidates_of(call):
    """Every plan that the call's last pass could have, in order."""
    with planning_only():
        found = []
        for number in range(max(plans_of(call)[-1].candidates, 1)):
            with candidate(number):
                found.append(plans_of(call)[-1])
    return found


def first_candidate(is_wanted, call):
    """Forces the first of the call's plans that is wanted. One must exist."""
    return candidate(list(map(is_wanted, candidates_of(call))).index(True))


def unchecked(
    checker, q, k, v, /, *rest, backward=True, normal=True, through_lse=False, learned=(), **options
):
    """The call that `checker` would check."""
    if checker is check_cache:
        return oneflash.cache_attention(q, k, v, *rest, **options)
    if backward:
        return results_of(q, k, v, *rest, dout=q.new_zeros(*q.shape[:-1], v.shape[-1]), **options)
    return (oneflash.varlen_attention if rest else oneflash.attention)(q, k, v, *rest, **options)


def check_plans(is_wanted, checker, *arguments, most=None, **options):
    """Runs `check` or `check_cache` under the last `most` plans that are wanted. One must exist."""

    def call():
        unchecked(checker, *arguments, **options)

    numbers = [number for number, plan in enumerate(candidates_of(call)) if is_wanted(plan)]
    assert numbers, "the call has no such plan"
    for number in numbers[-(most or len(numbers)) :]:
        with candidate(number):
            plans = plans_of(lambda: checker(*arguments, **options))
        assert any(map(is_wanted, plans)), "the plan was not taken"


def launches(plan, text):
    return any(text in kernel for kernel in plan.kernels)
