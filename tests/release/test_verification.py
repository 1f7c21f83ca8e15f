"""Each check of a release finds the fault that is planted for it."""

import dataclasses
import platform
import shutil
import zipfile

import pytest

from release import gpu_code, verify
from release.binaries import Linkage, read_linkage
from release.fatbins import Fatbins
from release.platforms import ARCHITECTURES, ARM, LINUX, WINDOWS
from release.process import ROOT, run


def test_the_c_api_is_read_from_the_header():
    header = (ROOT / "include/oneflash.h").read_text()
    api = verify.c_api(header)
    assert {"oneflash_forward", "oneflash_get_plan", "oneflash_last_error"} <= api
    assert len(api) == header.count("\nONEFLASH_API ")


@pytest.mark.skipif(platform.system() != "Linux", reason="reads the library as ELF")
def test_the_library_exports_what_a_release_allows():
    api = verify.c_api((ROOT / "include/oneflash.h").read_text())
    library = pytest.importorskip("oneflash._abi").LIBRARY_PATH  # a release checks its own
    assert read_linkage(library.read_bytes()).exports == api | verify.PRIVATE_EXPORTS


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="builds a library against glibc")
def test_faults_in_an_elf_library(tmp_path):
    def build(name, code, *flags):
        (tmp_path / "code.c").write_text(code)
        run("cc", "-shared", "-fPIC", "code.c", "-o", name, *flags, cwd=tmp_path)
        return read_linkage((tmp_path / name).read_bytes())

    here, other = (LINUX, ARM) if platform.machine() == "x86_64" else (ARM, LINUX)
    sound = build("libtorch.so", "int kept(void) { return 0; }")
    assert not list(verify.linkage_faults(sound, here, {"kept"}))
    code = """#include <sys/random.h>
        int kept(void);
        long stray(void* bytes) { return getrandom(bytes, kept(), 0); }"""
    assert list(
        verify.linkage_faults(build("bad.so", code, "-L.", "-ltorch"), other, {"kept"})
    ) == [
        f"is built for {here.machine}, not {other.machine}",
        "does not export kept",
        "exports stray, which is not C API",
        "links to libtorch.so",
        "needs GLIBC_2.25",
    ]


@pytest.mark.parametrize(
    "library", ["python313.dll", "cudart64_12.dll", "nvcuda.dll", "libcudart.so.12", "libc10.so"]
)
def test_only_the_systems_own_libraries_may_be_linked(library):
    found = Linkage(WINDOWS.machine, set(), {"kernel32.dll", library}, set())
    assert list(verify.linkage_faults(found, WINDOWS, set())) == [f"links to {library}"]


@pytest.mark.parametrize("place, faults", [("00", 0), ("10", 1), ("60", 1), ("40", 0)])
def test_a_spill_counts_in_the_main_loop_and_its_rare_paths(tmp_path, monkeypatch, place, faults):
    code = ["NOP", "NOP", "@P0 BRA 0x60", "@P1 BRA 0x10", "NOP", "EXIT", "NOP", "HMMA.16816 R0"]
    code[int(place, 16) // 16] = "LDL R1, [R1]"
    lines = [f"/*{16 * n:04x}*/  {text} ;  /* 0x0 */" for n, text in enumerate([*code, "BRA 0x30"])]
    monkeypatch.setattr(
        gpu_code, "_cuobjdump", lambda *_: "\n".join(["STACK:4 code for sm_80", *lines])
    )
    assert len(list(gpu_code.spill_faults(tmp_path / "mma_forward_f16.fatbin"))) == faults
    assert not list(gpu_code.spill_faults(tmp_path / "mma_forward_f16_options.fatbin"))


def test_missing_gpu_code(tmp_path, monkeypatch):
    inside = {architecture.removesuffix("a") for architecture in ARCHITECTURES}
    monkeypatch.setattr(gpu_code, "architectures", lambda fatbin: inside)
    fatbins = Fatbins(tmp_path, "12.9", [*ARCHITECTURES], "", {"copy": [*ARCHITECTURES]})
    assert not list(verify.fatbin_faults(fatbins))
    inside.remove("80-ptx")
    without_pascal = dataclasses.replace(
        fatbins, nvcc="13.0", kernels={"copy": [*ARCHITECTURES][1:]}
    )
    assert list(verify.fatbin_faults(without_pascal)) == [
        "the GPU code is from nvcc 13.0, but must be from 12.9.86",
        "no kernel is compiled for architecture 60",
        "copy.fatbin lacks architecture 80-ptx",
    ]
    fatbins.path("copy").write_bytes(b"code")
    assert not list(verify.embedding_faults(b"some code here", fatbins))
    assert list(verify.embedding_faults(b"some cod", fatbins)) == ["lacks the kernel copy"]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(("mode", "count"), [("speed", 0), ("size", 2), ("none", 2)])
def test_only_lz4_may_compress(tmp_path, mode, count):
    if "--compress-mode" not in run("nvcc", "--help"):
        pytest.skip("this nvcc has only LZ4")
    (tmp_path / "code.cu").write_text("__global__ void fill(int* x) { *x = 1; }")
    flags = "-gencode=arch=compute_80,code=[sm_80,compute_80]", f"--compress-mode={mode}"
    forced = ("-Xfatbin", "-compress-all") * (mode != "none")
    run("nvcc", "-fatbin", *flags, *forced, "code.cu", cwd=tmp_path)
    assert (
        list(gpu_code.compression_faults(tmp_path / "code.fatbin"))
        == ["has code for sm_80 that is not compressed with LZ4"] * count
    )


def test_a_miscompiled_cache_hint(tmp_path, monkeypatch):
    dumps = {"--dump-ptx": "", "--dump-sass": "LDGSTS.E.128 [R5], desc[UR16][R4.64] ;\n"}
    monkeypatch.setattr(gpu_code, "_cuobjdump", lambda option, fatbin: dumps[option])
    assert not list(gpu_code.cache_hint_faults(tmp_path / "decode.fatbin"))
    dumps["--dump-ptx"] += "createpolicy.fractional.L2::evict_first.b64 %rd1, 1.0;"
    dumps["--dump-sass"] += "LDGSTS.E.128 [R5], desc[UR1][R4.64] ;\n"
    assert list(gpu_code.cache_hint_faults(tmp_path / "decode.fatbin")) == [
        "has a cache policy in its PTX, which a driver may miscompile",
        "has a miscompiled copy: LDGSTS.E.128 [R5], desc[UR1][R4.64]",
    ]


def test_faults_in_a_wheel(tmp_path):
    (tmp_path / "python/oneflash").mkdir(parents=True)
    (tmp_path / "python/oneflash/forgotten.py").touch()
    files = {
        "oneflash.pth": "",
        "oneflash/include/oneflash.h": "",
        "flash_attn/__init__.py": "",
        "oneflash-1.dist-info/licenses/LICENSE": "",
        "oneflash-1.dist-info/WHEEL": "Tag: cp313-cp313-win_amd64\n",
        "oneflash-1.dist-info/METADATA": "Requires-Dist: torch>=2.4\n",
        "oneflash-1.dist-info/RECORD": "oneflash.pth,sha256=wrong,0\ngone.py,,\n",
    }
    with zipfile.ZipFile(tmp_path / "bad.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
        assert list(verify.content_faults(wheel, WINDOWS, "1", tmp_path)) == [
            "lacks oneflash/forgotten.py",
            "has the stray file flash_attn/__init__.py",
            "is tagged ['cp313-cp313-win_amd64']",
            "depends on torch, which installing it must never change",
        ]
        assert set(verify.record_faults(wheel)) >= {
            "lacks gone.py, which RECORD lists",
            "has oneflash.pth, which does not match RECORD",
            "has flash_attn/__init__.py, which does not match RECORD",
        }
