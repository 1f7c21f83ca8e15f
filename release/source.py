"""The commit being released: its version, and its sdist."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from release.process import ReleaseError, run

_SUFFIX = 'set(ONEFLASH_VERSION_SUFFIX "{}")'


@dataclass(frozen=True)
class Source:
    checkout: Path
    commit: str
    epoch: int  # the commit's time, which dates every file of the release
    base_version: str
    suffix: str  # empty unless this is a nightly build
    notes: str

    @property
    def version(self) -> str:
        return self.base_version + self.suffix

    @property
    def date(self) -> str:
        return datetime.fromtimestamp(self.epoch, timezone.utc).date().isoformat()


def identify(checkout: Path) -> Source:
    """A commit tagged v<version> is that version. Any other is a nightly build of it."""

    def git(*words: str) -> str:
        return run("git", "-C", checkout, *words).strip()

    if changed := git("status", "--short", "--untracked-files=no"):
        raise ReleaseError(f"a release is made from a commit, but these have changed:\n{changed}")
    commit, epoch = git("rev-parse", "HEAD"), int(git("log", "-1", "--format=%ct"))
    (version,) = re.findall(r"project\(oneflash VERSION (\S+)", git("show", "HEAD:CMakeLists.txt"))
    tag = f"v{version}"
    tags = [each for each in git("tag", "--points-at", "HEAD").split() if re.match(r"v\d", each)]
    if tag in tags:
        notes = git("tag", "--list", tag, "--format=%(contents:subject)%0a%0a%(contents:body)")
        return Source(checkout, commit, epoch, version, "", notes)
    if tags:
        raise ReleaseError(f"the commit's tag is {tags[0]}, but CMakeLists.txt asks for {tag}")
    suffix = f".dev{datetime.fromtimestamp(epoch, timezone.utc):%Y%m%d%H%M}+g{commit[:8]}"
    return Source(checkout, commit, epoch, version, suffix, git("log", "-1", "--format=%s"))


def build_sdist(source: Source, work: Path, dist: Path) -> Path:
    """Returns the sdist's unpacked tree. The wheels are built from it, which proves it whole."""
    exported, archive = work / "commit", work / "commit.tar"
    run("git", "-C", source.checkout, "archive", "--prefix=commit/", "-o", archive, source.commit)
    run("tar", "-xf", archive, "-C", work)
    project = exported / "CMakeLists.txt"
    text = project.read_text().replace(_SUFFIX.format(""), _SUFFIX.format(source.suffix))
    project.write_text(text)
    command = (sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", dist)
    run(*command, cwd=exported, env={"SOURCE_DATE_EPOCH": str(source.epoch)})
    run("tar", "-xf", dist / f"oneflash-{source.version}.tar.gz", "-C", work)
    return work / f"oneflash-{source.version}"
