"""What cmake/architectures.cmake makes of ONEFLASH_CUDA_ARCHITECTURES, with a stand-in for nvcc."""

import sys

import pytest

from release.process import ROOT, ReleaseError, run

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")


@pytest.fixture
def resolve(tmp_path):
    def call(wanted, nvcc_version):
        nvcc = tmp_path / "nvcc"
        nvcc.write_text(f"""#!/bin/sh
            [ "$1" = --version ] && echo "release {nvcc_version}, V" && exit
            printf 'sm_%s\\n' 60 61 70 75 80 86 89 90""")
        nvcc.chmod(0o755)
        options = (f"-DONEFLASH_NVCC={nvcc}", f"-DONEFLASH_CUDA_ARCHITECTURES={wanted}")
        report = run("cmake", *options, "-P", ROOT / "cmake/architectures.cmake")
        return report.partition("[")[2].partition("]")[0]

    return call


@pytest.mark.parametrize(
    ("wanted", "nvcc_version", "expected"),
    [
        ("all", "12.4", "60;70;75;80;90a;80-ptx"),
        ("all", "12.0", "60;70;75;80;80-ptx"),
        ("86;90;90a;75-ptx", "12.4", "86;90a;75-ptx"),
        ("none", "11.8", ""),
    ],
)
def test_the_architectures_that_are_built(resolve, wanted, nvcc_version, expected):
    assert resolve(wanted, nvcc_version) == expected


@pytest.mark.parametrize(
    ("wanted", "nvcc_version", "message"),
    [
        ("all", "11.8", "is nvcc 11.8, but C++20 needs 12.0"),
        ("90", "12.0", "'90a', but nvcc 12.0 can build oneflash only for 60;61;70;75;80;86"),
        ("120", "12.4", "asks for '120'"),
        ("8.6", "12.4", "has '8.6', but must be all, release, native, none, or a list"),
        ("90f", "12.4", "has '90f'"),
    ],
)
def test_what_cannot_be_built_is_refused_at_once(resolve, wanted, nvcc_version, message):
    with pytest.raises(ReleaseError) as caught:
        resolve(wanted, nvcc_version)
    assert message in " ".join(str(caught.value).split())
