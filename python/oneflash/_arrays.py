"""What the binding needs from an array library, and how NumPy and CuPy provide it."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from oneflash import _abi
from oneflash._errors import wrong
from oneflash._imports import imported_torch

Array = Any  # a torch tensor, a NumPy array or a CuPy array
Arrays = dict[str, Array]
Device = tuple[int, int, int]  # the fields of oneflash_device
View = tuple[int, int, Sequence[int], Sequence[int]]  # address, dtype, shape, strides in elements
Allocator = Callable[[tuple[int, ...], tuple[int, ...], Any], Array]  # shape, strides, dtype


@functools.lru_cache(1024)
def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for extent in shape[:0:-1]:
        strides.append(strides[-1] * (extent or 1))
    return tuple(reversed(strides)) if shape else ()


class ArrayKind(abc.ABC):
    """An array library. New arrays go on the device of `like`."""

    description: str

    @abc.abstractmethod
    def device(self, array: Array) -> Device:
        """Where a call on `array` runs."""

    @abc.abstractmethod
    def view(self, name: str, array: Array, device: Any) -> View:
        """Describes the argument `name`, which must be on `device`, a value of `place`."""

    @abc.abstractmethod
    def place(self, array: Array) -> Any:
        """The library's own name for the device of `array`."""

    @abc.abstractmethod
    def dtype(self, name: str) -> Any: ...

    @abc.abstractmethod
    def code(self, name: str, dtype: Any) -> int:
        """The oneflash_dtype of the argument `name`."""

    @abc.abstractmethod
    def address(self, array: Array) -> int: ...

    @abc.abstractmethod
    def empty(self, like: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        """A contiguous array."""

    def allocator(self, like: Array) -> Allocator:
        """Only a kind whose routes ask for other strides than contiguous ones must heed them."""
        return lambda shape, _, dtype: self.empty(like, shape, dtype)

    def borrow(self, like: Array, size: int, stream: int) -> tuple[Any, int]:
        """What to `give_back`, and the aligned address of a workspace.

        It is needed only until the call is enqueued: allocators follow stream order.
        """
        workspace = self.empty(like, (size,), self.dtype("bool"))
        if self.address(workspace) % _abi.WORKSPACE_ALIGNMENT:  # GPU allocators align it already
            workspace = self.empty(like, (size + _abi.WORKSPACE_ALIGNMENT,), self.dtype("bool"))
        address = self.address(workspace)
        return workspace, address + -address % _abi.WORKSPACE_ALIGNMENT

    def give_back(self, borrowed: Any) -> None:  # noqa: B027
        """An array frees itself."""

    @abc.abstractmethod
    def full(self, like: Array, count: int, value: int) -> Array:
        """An int64 vector."""

    @abc.abstractmethod
    def draw_rng_state(self, like: Array) -> Array:
        """Two int64 from the library's own generator."""

    @abc.abstractmethod
    def stack(self, arrays: Sequence[Array]) -> Array: ...

    @abc.abstractmethod
    def contiguous(self, array: Array) -> Array: ...

    def refuse_kind(self, name: str, value: object) -> NoReturn:
        complaint = f"is {type_name(value)}, but must be {self.description} like the first argument"
        raise wrong(TypeError, name, complaint)


def type_name(value: object) -> str:
    return "None" if value is None else f"a {type(value).__module__}.{type(value).__qualname__}"


def refuse_dtype(name: str, dtype: object) -> NoReturn:
    raise wrong(
        TypeError,
        name,
        f"has dtype {dtype}; oneflash takes float32, float16, bfloat16 and float8_e4m3fn "
        "values, int32 and int64 indices and bool masks",
    )


def refuse_device(name: str, found: object, expected: object) -> NoReturn:
    raise wrong(
        ValueError, name, f"is on device {found}, but must be on {expected} with the others"
    )


@functools.cache  # NumPy takes microseconds to name a dtype
def _numpy_code(dtype: Any) -> int | None:
    return _abi.DTYPES.get(dtype.name)


class NumpyArrays(ArrayKind):
    description = "a NumPy array"

    def __init__(self, module: Any) -> None:
        self.module = module

    def device(self, array: Array) -> Device:
        return _abi.CPU, 0, 0

    def place(self, array: Array) -> Any:
        return None

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def view(self, name: str, array: Array, device: Any) -> View:
        if not isinstance(array, self.module.ndarray):
            self.refuse_kind(name, array)
        if self.place(array) != device:
            refuse_device(name, self.place(array), device)
        code = self.code(name, array.dtype)
        strides = [stride // array.itemsize for stride in array.strides]
        return self.address(array), code, array.shape, strides

    def code(self, name: str, dtype: Any) -> int:
        return _numpy_code(dtype) or refuse_dtype(name, dtype)

    def addressable(self, name: str, array: Array, written: bool = False) -> Array:
        """`array`, or a copy if its elements are byte-swapped or off their natural alignment."""
        if not isinstance(array, self.module.ndarray):
            self.refuse_kind(name, array)
        steps = (self.address(array), *array.strides)
        usable = array.dtype.isnative and not any(step % (array.itemsize or 1) for step in steps)
        if written and not (usable and getattr(array.flags, "writeable", True)):
            raise wrong(
                ValueError,
                name,
                "is updated in place, so it must be writeable, aligned and in native byte order",
            )
        return array if usable else array.astype(array.dtype.newbyteorder("="))

    def dtype(self, name: str) -> Any:
        # NumPy knows the names of ml_dtypes' types once that is imported, as it is if q has one.
        return self.module.dtype(name)

    def empty(self, like: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.module.empty(shape, dtype)

    def full(self, like: Array, count: int, value: int) -> Array:
        vector = self.empty(like, (count,), "int64")
        vector.fill(value)
        return vector

    def draw_rng_state(self, like: Array) -> Array:
        return self.module.random.randint(0, 2**31 - 1, size=2).astype("int64")

    def stack(self, arrays: Sequence[Array]) -> Array:
        return self.module.stack(arrays)

    def contiguous(self, array: Array) -> Array:
        return self.module.ascontiguousarray(array)


class CupyArrays(NumpyArrays):
    description = "a CuPy array"

    def device(self, array: Array) -> Device:
        with array.device:
            return _abi.CUDA, array.device.id, self.module.cuda.get_current_stream().ptr

    def place(self, array: Array) -> Any:
        return array.device.id

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def empty(self, like: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        with like.device:
            return super().empty(like, shape, dtype)

    def full(self, like: Array, count: int, value: int) -> Array:
        with like.device:
            return super().full(like, count, value)

    def draw_rng_state(self, like: Array) -> Array:
        with like.device:
            return super().draw_rng_state(like)


def is_torch(array: object) -> bool:
    torch = imported_torch()
    return torch is not None and isinstance(array, torch.Tensor)


def require_torch(**arguments: object) -> None:
    for name, value in arguments.items():
        if not is_torch(value):
            raise wrong(TypeError, name, f"is {type_name(value)}, but must be a torch tensor")


def rank_of(value: Any) -> int:
    """The number of axes, and 0 for what is no array."""
    # torch 2.4 cannot compile getattr with a default on a tensor.
    return int(value.ndim if is_torch(value) else getattr(value, "ndim", 0))
