"""The CUDA driver's API through ctypes, for the emulator and for a real GPU alike."""

import ctypes
import struct
from ctypes import byref, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p

import torch

MAP_BYTES = 128
CLUSTER = 4  # the launch attribute
SHARED_BYTES = 4 * 8192 + 16


class DriverError(Exception):
    def __init__(self, code, text):
        super().__init__(f"error {code}: {text}")
        self.code = code


class Driver:
    """Device 0 with the probes loaded, and one buffer that holds a probe's input and output."""

    HALF = 1 << 16

    def __init__(self, library, image, device, architecture):
        self.library = ctypes.CDLL(str(library))
        self.architecture = architecture
        self.memory = torch.zeros(2 * self.HALF, dtype=torch.uint8, device=device)
        self.call("cuInit", 0)
        self.bind(0)
        self.module = c_void_p()
        self.call("cuModuleLoadData", byref(self.module), image)

    def call(self, name, *arguments):
        code = getattr(self.library, name)(*arguments)
        if code:
            text = c_char_p()
            self.library.cuGetErrorString(code, byref(text))
            raise DriverError(code, text.value.decode())

    def bind(self, ordinal):
        context = c_void_p()
        self.call("cuDevicePrimaryCtxRetain", byref(context), ordinal)
        self.call("cuCtxSetCurrent", context)

    def function(self, name):
        function = c_void_p()
        self.call("cuModuleGetFunction", byref(function), self.module, name.encode())
        return function

    def tensor_map(self, extents, strides, box, swizzle, offset=0):
        """A map of 16-bit elements over the input."""
        space = ctypes.create_string_buffer(2 * MAP_BYTES)
        address = ctypes.addressof(space) + -ctypes.addressof(space) % MAP_BYTES
        self.call(
            "cuTensorMapEncodeTiled",
            c_void_p(address),
            1,
            len(extents),
            c_void_p(self.memory.data_ptr() + offset),
            (c_uint64 * 5)(*extents),
            (c_uint64 * 4)(*strides),
            (c_uint32 * 5)(*box),
            (c_uint32 * 5)(1, 1, 1, 1, 1),
            *(0, swizzle, 0, 0),
        )
        return ctypes.string_at(address, MAP_BYTES)

    def run(
        self, name, threads, data, *, blocks=1, cluster=1, settings=(), tensor_map=b"", shared=None
    ):
        """Runs a probe on a tensor's bytes, and returns the output's, which start as zeros."""
        data = data.contiguous().view(torch.uint8).flatten()
        self.memory.zero_()
        self.memory[: len(data)] = data
        base = self.memory.data_ptr()
        if not self.memory.is_cuda:
            self.library.oneflash_emulator_declare(c_void_p(base), c_size_t(len(self.memory)))
        words = [value % 2**32 for value in (*settings, *[0] * (8 - len(settings)))]
        params = struct.pack("128sQQ8I80x", tensor_map, base, base + self.HALF, *words)
        attribute = ctypes.create_string_buffer(struct.pack("i4x3I52x", CLUSTER, cluster, 1, 1))
        sizes = (blocks, 1, 1, threads, 1, 1, shared or SHARED_BYTES)
        config = struct.pack("7I4x8xQI4x", *sizes, ctypes.addressof(attribute), cluster > 1)
        self.call("cuLaunchKernelEx", config, self.function(name), (c_char_p * 1)(params), None)
        self.call("cuStreamSynchronize", None)
        return self.memory[self.HALF :].cpu().clone()
