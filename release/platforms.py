"""What a release promises: its platforms and its GPU architectures."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Platform:
    name: str
    title: str
    needs: str
    zig_target: str
    wheel_tag: str
    library: str  # its path in the wheel
    machine: str  # as the library's header names it

    @property
    def is_windows(self) -> bool:
        return "windows" in self.zig_target


LINUX = Platform(
    "linux-x86_64",
    "Linux, x86-64",
    "glibc 2.17 or later",
    "x86_64-linux-gnu.2.17",
    "manylinux_2_17_x86_64",
    "oneflash/lib/liboneflash.so",
    "EM_X86_64",
)
ARM = Platform(
    "linux-aarch64",
    "Linux, Arm64 (Grace, Jetson)",
    "glibc 2.17 or later",
    "aarch64-linux-gnu.2.17",
    "manylinux_2_17_aarch64",
    "oneflash/lib/liboneflash.so",
    "EM_AARCH64",
)
WINDOWS = Platform(
    "windows-x86_64",
    "Windows, x86-64",
    "Windows 10 or later",
    "x86_64-windows-gnu",
    "win_amd64",
    "oneflash/lib/oneflash.dll",
    "IMAGE_FILE_MACHINE_AMD64",
)
PLATFORMS = (LINUX, ARM, WINDOWS)

# Kept apart from cmake/architectures.cmake, which it checks.
ARCHITECTURES = {
    "60": "Pascal: GTX 10 series, P4, P40, P100",
    "70": "Volta: V100",
    "75": "Turing: T4, RTX 20 series",
    "80": "Ampere and Ada: A100, L4, RTX 30 and 40 series",
    "87": "Jetson Orin",
    "90a": "Hopper: H100, H200, GH200",
    "100": "Blackwell: B200, GB200",
    "120": "Blackwell: RTX 50 series",
    "80-ptx": "Later GPUs: the driver compiles it on first use",
}
