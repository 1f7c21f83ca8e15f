"""The back ends that the suite runs on. To add one, add a Target to `present`."""

import collections
import dataclasses
import enum
import functools
import math
import os

import torch

from oneflash import _abi
from oneflash._arrays import ArrayKind
from oneflash._torch.arrays import TORCH

GUARD_BYTES = 512
EMULATED = hasattr(_abi.library, "oneflash_emulator_inject")  # see docs/emulator.md


class Size(enum.IntEnum):
    """How much work a target can do in a test. Tests carry the markers `large` and `huge`."""

    SMALL = 0  # up to about a GFLOP
    LARGE = 1  # seconds on a CPU
    HUGE = 2  # needs a GPU's speed or memory


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    backend: str  # the value of ONEFLASH_BACKEND; "" leaves the choice to the library
    device: str  # where the tests put their tensors
    size: Size
    timeout: int  # seconds for each test
    chip: str = ""  # the emulated GPU that takes the CPU tensors, such as "sm_80"

    @property
    def refuses_bad_indices(self):
        """Whether values in index tensors raise an error by default, instead of giving NaN."""
        return self.backend == "cpu"

    @property
    def may_refuse(self):
        return self.backend not in ("", "cpu")

    @property
    def architecture(self):
        """80 for sm_80, and 0 for the CPU."""
        return 0 if self.backend == "cpu" else int((self.chip or _devices()[0]["architecture"])[3:])

    def has_ampere_instructions(self):
        return self.architecture >= 80

    def uses_hopper_kernels(self):
        return self.architecture == 90 and self.backend in ("", "sm90")

    def activate(self, monkeypatch):
        if self.backend:
            monkeypatch.setenv("ONEFLASH_BACKEND", self.backend)
        else:
            monkeypatch.delenv("ONEFLASH_BACKEND", raising=False)
        if self.chip:
            pose_as(self.chip, monkeypatch)

    def synchronize(self):
        if self.device == "cuda":
            torch.cuda.synchronize()

    def randn(self, *shape, dtype=torch.bfloat16):
        """Standard normal values, with NaN all round them in memory."""
        values = torch.randn(shape, device=self.device)
        return surrounded(shape, dtype, self.device)[0].copy_(values)

    def qkv(self, batch, queries, keys, heads, kv_heads, dim, value_dim=None, dtype=torch.bfloat16):
        """Dense inputs, or with batch=None packed ones."""
        lead = () if batch is None else (batch,)
        return (
            self.randn(*lead, queries, heads, dim, dtype=dtype),
            self.randn(*lead, keys, kv_heads, dim, dtype=dtype),
            self.randn(*lead, keys, kv_heads, value_dim or dim, dtype=dtype),
        )

    def ints(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def offsets(self, lengths):
        return self.ints([0, *lengths]).cumsum(0, dtype=torch.int32)


@functools.cache
def _devices():
    return _abi.describe(True)["cuda"]["devices"]


def pose_as(chip, monkeypatch):
    """Hands CPU tensors to the library as those of an emulated GPU."""
    (ordinal,) = (each["index"] for each in _devices() if each["architecture"] == chip)
    monkeypatch.setattr(TORCH, "device", lambda array: (_abi.CUDA, ordinal, 0))


def surrounded(shape, dtype, device):
    """A 256-byte aligned tensor of 0xFF bytes, which is NaN in every type, and its two guards."""
    size = math.prod(shape) * dtype.itemsize
    memory = torch.full((size + 2 * GUARD_BYTES + 256,), 255, dtype=torch.uint8, device=device)
    start = GUARD_BYTES + -memory.data_ptr() % 256
    tensor = torch.empty(0, dtype=dtype, device=device)
    tensor.set_(memory.untyped_storage(), start // dtype.itemsize, tuple(shape))
    return tensor, (memory[:start], memory[start + size :])


def allocate_with(empty, monkeypatch):
    """Results and workspaces then come from `empty(like, shape, dtype, strides)`."""

    def allocator(like):
        return lambda shape, strides, dtype: empty(like, shape, dtype, strides)

    monkeypatch.setattr(TORCH, "allocator", allocator)
    monkeypatch.setattr(TORCH, "borrow", functools.partial(ArrayKind.borrow, TORCH))


class Guards:
    """An allocator that remembers the guard bytes round what it hands out."""

    def __init__(self):
        self.buffers = []

    def empty(self, like, shape, dtype, strides=()):
        tensor, both = surrounded(shape, dtype, like.device)
        if strides:  # a permutation of the axes
            tensor.set_(tensor.untyped_storage(), tensor.storage_offset(), shape, strides)
        self.buffers.append((f"{dtype} {tuple(shape)}", both))
        return tensor

    def check(self):
        buffers, self.buffers = self.buffers, []
        lowest = [torch.cat(both).min() for _, both in buffers]
        for (description, _), byte in zip(buffers, lowest):
            assert byte == 255, f"a write strayed outside a buffer of {description}"


def count_calls(monkeypatch):
    """Counts the passes that the library completes, to prove that a caller did not fall back."""
    counts = collections.Counter()

    def count(name):
        function = getattr(_abi.library, "oneflash_" + name)

        def counted(call):
            status = function(call)
            counts[name] += status == 0
            return status

        monkeypatch.setattr(_abi.library, "oneflash_" + name, counted)

    count("forward")
    count("backward")
    return counts


def has_gpu_code():
    return bool(_abi.describe(False)["cuda"]["architectures"])


def _gpu_backends():
    if not torch.cuda.is_available() or not has_gpu_code():
        return []
    architecture = int(_devices()[0]["architecture"][3:])  # which follows ONEFLASH_POSE_AS
    return ["simt"] + ["mma"] * (architecture >= 75) + ["sm90"] * (architecture == 90)


def emulated(backend, chip):
    return Target(f"{backend or 'auto'}@{chip}", backend, "cpu", Size.SMALL, 300, f"sm_{chip}")


def present():
    if EMULATED:
        poses = [("sm90", 90), ("mma", 75), ("mma", 80), ("mma", 86), ("simt", 61), ("", 120)]
        return [emulated(*pose) for pose in poses]
    targets = [Target("cpu", "cpu", "cpu", Size.LARGE, 300)]
    backends = _gpu_backends()
    timeout = int(os.environ.get("ONEFLASH_TEST_GPU_TIMEOUT", "30"))
    targets += [Target(backend, backend, "cuda", Size.HUGE, timeout) for backend in backends]
    if backends:
        targets.append(Target("auto", "", "cuda", Size.HUGE, timeout))
    return targets
