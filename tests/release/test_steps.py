"""Versions, the reuse of fatbins, publishing and the compatibility table."""

import json
import os
import shutil

import pytest

from release import compat, publish, source
from release.process import ROOT, ReleaseError, run


@pytest.fixture
def git(tmp_path):
    def call(*words):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.test")
        when = {"GIT_COMMITTER_DATE": "2026-03-04T23:30:00-02:00"}
        return run("git", *identity, *words, cwd=tmp_path, env=when).strip()

    (tmp_path / "CMakeLists.txt").write_text("project(oneflash VERSION 1.2.3 LANGUAGES C)\n")
    call("init")
    call("add", ".")
    call("commit", "--message", "First")
    return call


def test_a_nightly_carries_its_date_and_commit(tmp_path, git):
    version = f"1.2.3.dev202603050130+g{git('rev-parse', 'HEAD')[:8]}"
    assert source.identify(tmp_path).version == version


def test_a_tag_gives_the_plain_version_and_the_notes(tmp_path, git):
    git("tag", "v1.2.4")
    with pytest.raises(ReleaseError, match=r"tag is v1\.2\.4, but .* asks for v1\.2\.3"):
        source.identify(tmp_path)
    git("tag", "v1.2.3", "--message", "Faster\n\nAnd smaller.")
    found = source.identify(tmp_path)
    assert (found.version, found.notes) == ("1.2.3", "Faster\n\nAnd smaller.")


def test_uncommitted_changes_are_refused(tmp_path, git):
    (tmp_path / "CMakeLists.txt").write_text("")
    with pytest.raises(ReleaseError, match=r"CMakeLists\.txt"):
        source.identify(tmp_path)


def test_fatbins_of_other_sources_are_refused(tmp_path):
    for folder in ("cmake", "src/core", "src/kernels"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    planned = {"nvcc": "12.9", "architectures": "80", "filter": "", "kernels": {}}
    (tmp_path / "planned.json").write_text(json.dumps(planned))
    run("cmake", f"-DFOLDER={tmp_path}", "-P", tmp_path / "cmake/fatbin_folder.cmake")
    (tmp_path / "CMakeLists.txt").write_text("""cmake_minimum_required(VERSION 3.25)
        project(reader NONE)
        include(cmake/fatbin_folder.cmake)
        oneflash_read_fatbin_folder(${PROJECT_SOURCE_DIR})
        message(STATUS "nvcc ${ONEFLASH_NVCC_VERSION} for ${ONEFLASH_ARCHITECTURES}")""")
    configure = ("cmake", "-S", tmp_path, "-B", tmp_path / "build")
    assert "nvcc 12.9 for 80" in run(*configure)
    with (tmp_path / "src/core/problem.h").open("a") as header:
        header.write("// changed\n")
    with pytest.raises(ReleaseError, match=r"another\s+version"):
        run(*configure)


def test_publishing_passes_every_file_and_the_notes_as_text(tmp_path, make_dist, monkeypatch):
    (tmp_path / "gh").write_text('#!/bin/sh\nprintf "%s\\n" "$@" > "$0.log"\n')
    (tmp_path / "gh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with pytest.raises(ReleaseError, match="trial build"):
        publish.publish(make_dist("1", kernel_filter="merge"))
    assert not (tmp_path / "gh.log").exists()
    dist = make_dist("2.dev1", "a.whl", notes="--draft $(id) 'x'")
    publish.publish(dist)
    words = (tmp_path / "gh.log").read_text().splitlines()
    assert words[:3] == ["release", "create", "v2.dev1"]
    assert {"--notes=--draft $(id) 'x'", "--prerelease", *map(str, dist.iterdir())} <= set(words)


def test_a_few_cells_cover_every_version():
    torches = {"3.9": range(4, 9), "3.10": range(4, 12), "3.13": range(6, 12), "3.14": [9, 10, 11]}
    cells = [(python, f"2.{minor}") for python, minors in torches.items() for minor in minors]
    chosen = compat.covering(cells)
    assert len(chosen) == 8 and set(chosen) <= set(cells)
    assert [set(axis) for axis in zip(*chosen)] == [set(axis) for axis in zip(*cells)]


def test_the_table_tells_passed_from_failed_and_not_run(tmp_path):
    for python, torch, passed in [
        ("3.9", "2.4", True),
        ("3.10", "2.10", False),
        ("3.10", "jax0.7", True),
    ]:
        result = {"wheel": "a.whl", "python": python, "torch": torch, "passed": passed}
        (tmp_path / f"{python}-{torch}.json").write_text(json.dumps(result))
    assert compat.table(tmp_path).splitlines()[-5:] == [
        "|  | Python 3.9 | Python 3.10 |",
        "| --- | --- | --- |",
        "| jax 0.7 |  | passed |",
        "| torch 2.4 | passed |  |",
        "| torch 2.10 |  | **failed** |",
    ]


def test_the_compatibility_workflow_has_every_pair_in_few_jobs(monkeypatch):
    cells = [(f"3.{python}", f"2.{torch}") for python in range(9, 19) for torch in range(4, 34)]
    monkeypatch.setattr(compat, "all_cells", lambda platform: cells)
    jobs = compat.matrix()
    assert len(jobs) == 90
    for runner in compat.RUNNERS.values():
        words = " ".join(job["cells"] for job in jobs if job["runner"] == runner).split()
        assert sorted(map(compat.parse_cell, words)) == sorted(cells)
