"""The suite's numerical tests, with torch, on the Windows and Arm wheels: `make test-foreign`."""

import warnings

import pytest
import systems

from release.process import ROOT

pytestmark = [pytest.mark.release, pytest.mark.timeout(7200)]

# From 2.11, torch for Arm brings CUDA's libraries with it.
PACKAGES = (
    *("torch==2.8.0", systems.NUMPY, "einops", "hypothesis"),
    *("pytest", "pytest-timeout", "pytest-xdist"),
)
SUBJECTS = "dense varlen cache decode indices merge options edges block_mask sdpa".split()


@pytest.mark.parametrize("kind", systems.each(systems.Windows, systems.Arm))
def test_the_numerical_tests_pass(kind, dist, tmp_path):
    system = kind(tmp_path)
    system.install(dist)
    system.use(*PACKAGES)
    files = [system.path(ROOT / f"tests/test_{subject}.py") for subject in SUBJECTS]
    chosen = ("--target=cpu", "--sample=0", "-m", "not large")
    report = system.python("-m", "pytest", "-q", "-p", "no:cacheprovider", *chosen, *files)
    summary = report.strip().splitlines()[-1]
    assert " passed" in summary
    warnings.warn(f"{kind.__name__}: {summary}", stacklevel=1)  # so that pytest shows it
