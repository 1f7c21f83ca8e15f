"""Runs every test that takes `target` on each back end present; --target picks among them."""

import os
import random
import sys
import tempfile

import numpy
import pytest
import targets
import torch

import oneflash
from oneflash._torch import memo, sdpa_override

oneflash.activate("fa2", "fa3")  # before any test imports transformers


def pytest_addoption(parser):
    parser.addoption(
        "--target",
        action="append",
        default=[],
        metavar="NAME",
        help="run only this back end's tests: cpu, simt, mma, sm90, auto; emulated, such as "
        "mma@80; or host, for the tests of no back end. May be repeated",
    )
    parser.addoption(
        "--sample",
        type=int,
        metavar="SEED",
        help="run each test that takes a target just once on each back end, with arguments and an "
        "emulated chip drawn from SEED",
    )
    parser.addoption(
        "--shuffle", type=int, metavar="SEED", help="run the tests in an order drawn from SEED"
    )


def pytest_configure(config):
    if not targets.has_gpu_code():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or the examples and the docs would choose a GPU
    os.environ["ONEFLASH_OWN_KERNELS"] = "1"  # on a chip where torch's are faster too
    config.targets = targets.present()
    unknown = set(config.getoption("target")) - {"host", *(each.name for each in config.targets)}
    if unknown:
        raise pytest.UsageError(f"no such target is present: {', '.join(sorted(unknown))}")
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    torch.set_num_threads(max(2, torch.get_num_threads() // workers))
    # torch would otherwise reuse graphs that an earlier run traced through other code of ours.
    compiled = tempfile.TemporaryDirectory(prefix="oneflash-compiled-")
    config.add_cleanup(compiled.cleanup)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = compiled.name


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        present = metafunc.config.targets
        metafunc.parametrize("target", present, ids=[each.name for each in present], indirect=True)


def _target_of(item):
    return item.callspec.params.get("target") if hasattr(item, "callspec") else None


def _applies(item, target):
    marked = item.get_closest_marker
    size = targets.Size.HUGE if marked("huge") else targets.Size.LARGE if marked("large") else 0
    if marked("cuda") and target.device != "cuda":
        return False
    if marked("per_device") and target.may_refuse:
        return False
    return size <= target.size


def _outside_sample(items, seed):
    groups = {}
    for item in items:
        if target := _target_of(item):
            key = f"{item.path.name} {item.originalname} {target.backend or 'mma'} {seed}"
            groups.setdefault(key, []).append(item)
    drawn = {random.Random(key).choice(group) for key, group in groups.items()}
    return [item for item in items if _target_of(item) and item not in drawn]


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in its own
def pytest_collection_modifyitems(config, items):
    chosen = config.getoption("target")
    kept, dropped = [], []
    for item in items:
        target = _target_of(item)
        wanted = not chosen or (target.name if target else "host") in chosen
        if targets.EMULATED and not target and item.path.parent.name != "emulator":
            wanted = False  # it would use the CPU back end, as in an ordinary run
        (kept if wanted and (not target or _applies(item, target)) else dropped).append(item)
        if item.get_closest_marker("huge"):  # many at once would not fit the GPU's memory
            item.add_marker(pytest.mark.xdist_group(f"huge{len(kept) % 2}"))
        if target and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(target.timeout))
    if config.getoption("sample") is not None:
        dropped += _outside_sample(kept, config.getoption("sample"))
    config.hook.pytest_deselected(items=dropped)
    left_out = set(dropped)
    items[:] = [item for item in kept if item not in left_out]
    if config.getoption("shuffle") is not None:
        random.Random(config.getoption("shuffle")).shuffle(items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except oneflash.UnsupportedError as error:
        target = _target_of(item)
        refused = "the forced back end cannot" in str(error)
        if target and target.may_refuse and refused and not item.get_closest_marker("required"):
            pytest.skip(str(error))
        raise


def _process_state():
    flex_override = sys.modules.get("oneflash._torch.flex.override")
    return {
        **{name: text for name, text in os.environ.items() if name.startswith("ONEFLASH_")},
        "working folder": os.getcwd(),
        "threads": torch.get_num_threads(),
        "default dtype": torch.get_default_dtype(),
        "grad mode": torch.is_grad_enabled(),
        "deterministic mode": torch.are_deterministic_algorithms_enabled(),
        "process group": torch.distributed.is_available() and torch.distributed.is_initialized(),
        "sdpa override": len(sdpa_override._libraries),
        "flex override": bool(flex_override and flex_override.is_installed()),
    }


@pytest.fixture(autouse=True)
def _isolated():
    """Each test starts alike. One that leaves a change behind fails, and not some later one."""
    before = _process_state()
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in ("ONEFLASH_BACKEND", "ONEFLASH_CHECK"):
            monkeypatch.delenv(name, raising=False)
        memo.forget()  # or a call would get the workspace of another back end
        torch.manual_seed(0)
        numpy.random.seed(0)
        yield
    assert _process_state() == before, "the test changed the state of the whole process"


@pytest.fixture
def guards():
    return targets.Guards()


@pytest.fixture
def target(request, monkeypatch, guards):
    """A back end. All that oneflash allocates starts as NaN and has its guard bytes checked."""
    chosen = request.param
    chosen.activate(monkeypatch)
    if not request.node.get_closest_marker("unguarded"):
        targets.allocate_with(guards.empty, monkeypatch)
    yield chosen
    try:
        chosen.synchronize()
    except RuntimeError as error:
        if "PYTEST_XDIST_WORKER" in os.environ:
            request.config.pluginmanager.getplugin("capturemanager").suspend()
            print(f"\n{request.node.nodeid}: {error}", file=sys.stderr, flush=True)
            os._exit(1)  # a GPU fault ruins the process; xdist starts another for the other tests
        request.session.shouldstop = "a GPU fault ruined this process"
        raise
    guards.check()
    if chosen.device == "cuda" and torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()  # other workers share the GPU


@pytest.fixture
def calls(monkeypatch):
    return targets.count_calls(monkeypatch)
