"""Each instruction of the thin layer gives the same, known result emulated and on a GPU."""

import numpy as np
import pytest
import torch
from drivers import Driver
from emulation import BUILD

LANE = torch.arange(32)


@pytest.fixture(scope="module", params=["emulator", "gpu-sm75", "gpu-sm80", "gpu-sm90"])
def driver(request):
    if request.param == "emulator":
        library = BUILD / "liboneflash_emulated.so"
        if not library.exists():
            pytest.skip("the emulator is not built")
        return Driver(library.resolve(), bytes((BUILD / "modules/probes.so").resolve()), "cpu", 90)
    architecture = int(request.param[-2:])
    image = BUILD / f"probes_sm{architecture}.fatbin"
    if not torch.cuda.is_available() or not image.exists():
        pytest.skip("needs a GPU and the gpu_probes target")
    chip = int("{}{}".format(*torch.cuda.get_device_capability()))
    if chip < architecture or (architecture == 90 and chip != 90):
        pytest.skip(f"sm_{chip} does not run this code")
    return Driver("libcuda.so.1", image.read_bytes(), "cuda", architecture)


def need(driver, architecture):
    if driver.architecture < architecture:
        pytest.skip(f"sm_{driver.architecture} lacks the instruction")


def table(output, dtype, *shape):
    return output.view(dtype)[: int(np.prod(shape))].reshape(shape)


def same(actual, expected, rtol=0.0, atol=0.0):
    torch.testing.assert_close(
        actual.double(), expected.double(), rtol=rtol, atol=atol, equal_nan=True
    )


def small_integers(*shape):
    return torch.randint(-4, 5, shape).double()


def to_fragment(matrix):
    """(16 * warps, columns) as (threads, values), in the order of a tensor core's accumulators."""
    pieces = matrix.reshape(-1, 2, 8, matrix.shape[1] // 8, 4, 2)
    return pieces.permute(0, 2, 4, 3, 1, 5).reshape(2 * matrix.shape[0], -1)


def to_a_registers(matrix):
    """(16 * warps, 32 bytes) as (threads, 4 words)."""
    words = matrix.contiguous().view(torch.int32).reshape(-1, 2, 8, 2, 4)
    return words.permute(0, 2, 4, 3, 1).reshape(-1, 4)


def swizzled(offsets, width):
    """Byte offsets, with the number of their 128-byte line XORed into that of their 16 bytes."""
    return offsets ^ (offsets // 128 % (width // 16) * 16)


def test_lanes(driver):
    values = torch.randint(1, 2**24, (64,), dtype=torch.int32)
    got = table(driver.run("lanes", 64, values, blocks=2), torch.int32, 2, 64, 11).tolist()
    numbers = values.tolist()
    for block in range(2):
        for thread, value in enumerate(numbers):
            warp = numbers[thread // 32 * 32 :][:32]
            both = (value | (value ^ 0xFFFFFFFF) << 32).to_bytes(8, "little")
            assert [word % 2**32 for word in got[block][thread]] == [
                *(block, 2, warp[value % 32], numbers[thread ^ 5]),
                sum(other % 2 << lane for lane, other in enumerate(warp)),
                thread // 32,
                (value & -value).bit_length() - 1,
                int.from_bytes(bytes(both[index] for index in (3, 0, 2, 6)), "little"),
                *(sum(numbers), 0x42000000, 0),
            ]


def test_math(driver):
    pairs = torch.randn(256, 2) * 2.0 ** torch.randint(-26, 8, (256, 2))
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 2**-25, 3 * 2**-25]
    edges = [0.0, torch.inf, -torch.inf, torch.nan, 65519.0, 65520.0, -130.0, 128.0, 1e30]
    special = torch.tensor(ties + edges)
    pairs[: len(special), 0] = special
    pairs[100 : 100 + len(special), 1] = special
    got = table(driver.run("math", 256, pairs), torch.float32, 256, 15)
    x, y = pairs.unbind(1)
    same(got[:, 0], torch.where(x < -126, 0, x.exp2()), rtol=2**-21)
    same(got[:, 1], x.log2(), rtol=2**-21, atol=2**-21)
    same(got[:, 2], 1 / x, rtol=2**-22)
    same(got[:, 3:6], torch.stack([x.fmax(y), x.fmin(y), x.abs()], 1))
    same(got[:, 6], (x.double() * y.double() - (x * y).double()).float())
    same(got[:, 7], pairs.view(torch.float16)[:, 1])
    same(got[:, 8:9].contiguous().view(torch.float16), pairs.half())
    same(got[:, 9:10].contiguous().view(torch.bfloat16), pairs.bfloat16())
    signs = pairs.view(torch.int16)[:, [0, 2, 1, 3]] >> 15
    same(got[:, 10:12].contiguous().view(torch.int16), signs)
    same(got[:, 12], x.tanh(), rtol=2**-16)
    for column, dtype in ((13, torch.float16), (14, torch.bfloat16)):
        left, right = pairs.view(dtype).chunk(2, 1)
        same(got[:, column : column + 1].contiguous().view(dtype), left + right)


def test_every_e4m3_value_widens_exactly(driver):
    codes = torch.arange(256, dtype=torch.uint8)
    pairs = torch.stack([codes, codes.flip(0), codes, codes], 1)
    got = table(driver.run("widen_e4m3", 256, pairs), torch.float16, 256, 2)
    same(got, pairs[:, :2].view(torch.float8_e4m3fn).float())


def test_async_copy_and_load_matrices(driver):
    rows = torch.randint(1, 2**15, (32, 8), dtype=torch.int16)
    got = table(driver.run("load_matrices", 32, rows), torch.int16, 32, 2, 4, 2)
    matrices = torch.where(LANE[:, None] % 5 == 0, 0, rows).flip(0).reshape(4, 8, 8)
    for form, expected in enumerate([matrices, matrices.mT]):
        same(got[:, form], expected.reshape(4, 32, 2).transpose(0, 1))


def run_mma(driver, a, b, c):
    b_registers = b.contiguous().view(torch.int32).reshape(8, 2, 4).transpose(1, 2).reshape(32, 2)
    data = torch.cat([to_a_registers(a), b_registers, to_fragment(c).view(torch.int32)], 1)
    return table(driver.run("mma_" + str(a.dtype)[6:], 32, data), torch.float32, 32, 4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_mma(driver, dtype):
    need(driver, 75 if dtype == torch.float16 else 80)
    depth = 32 // dtype.itemsize
    a, b, c = small_integers(16, depth), small_integers(8, depth), small_integers(16, 8)
    same(run_mma(driver, a.to(dtype), b.to(dtype), c.float()), to_fragment(a @ b.T + c))


def test_tf32_truncates_its_operands_and_its_sum(driver):
    need(driver, 80)
    a, b, c = torch.zeros(16, 8), torch.eye(8), torch.zeros(16, 8)
    a[0, 0] = 1 + 2**-10 + 2**-11 + 2**-12
    a[0, 1], c[0, 1] = 3 * 2**-25, 1.0
    assert run_mma(driver, a, b, c)[0, :2].tolist() == [1 + 2**-10, 1.0]


def test_store_matrices_elect_and_fp8(driver):
    need(driver, 90)
    values = torch.randn(32, 4) * 2.0 ** torch.randint(-11, 10, (32, 4))
    values[:6, 0] = torch.tensor([1.0625, 1.1875, 2**-10, 3 * 2**-10, 1e9, -torch.inf])
    got = table(driver.run("hopper_lanes", 32, values), torch.int32, 32, 6)
    same(got[:, :4], values.view(torch.int32).T.reshape(32, 4))
    assert got[:, 4].tolist() == [1] * 32
    rounded = values[:, :2].clamp(-448, 448).to(torch.float8_e4m3fn)
    same(got[:, 5:].contiguous().view(torch.uint8)[:, :2], rounded.view(torch.uint8))


def load_box(driver, source, tensor_map, origin, rows, width):
    size = rows * width
    output = driver.run("load_box", 32, source, settings=(*origin, size), tensor_map=tensor_map)
    return output[swizzled(torch.arange(size), width)].view(torch.int16).reshape(rows, -1)


@pytest.mark.parametrize("swizzle", [0, 1, 2, 3])
def test_box_is_swizzled_and_zero_outside_the_tensor(driver, swizzle):
    need(driver, 90)
    width = 16 << swizzle
    source = torch.randint(1, 2**15, (2, 20, 3, 72), dtype=torch.int16)
    strides = (3 * 144, 144, 60 * 144, 16)
    tensor_map = driver.tensor_map((72, 20, 3, 2, 1), strides, (width // 2, 32, 1, 1, 1), swizzle)
    expected = torch.zeros(32, width // 2)
    expected[3:23, :8] = source[1, :, 2, 64:]
    same(load_box(driver, source, tensor_map, (64, -3, 2, 1, 0), 32, width), expected)


def test_ragged_box_wraps_to_its_sequence(driver):
    need(driver, 90)
    source = torch.randint(1, 2**15, (40, 2, 64), dtype=torch.int16)
    start, length, claimed = 7, 11, 2**30
    extents = (64, claimed, 2, 2**31 - 1, claimed + 1)
    tensor_map = driver.tensor_map(extents, (256, 128, 256, 2**34 - 256), (64, 16, 1, 1, 1), 3)
    origin = (0, claimed - length, 1, start + length, claimed)
    expected = torch.zeros(16, 64)
    expected[:length] = source[start : start + length, 1]
    same(load_box(driver, source, tensor_map, origin, 16, 128), expected)


def test_ragged_box_is_stored_within_its_sequence(driver):
    need(driver, 90)
    box = torch.randint(1, 2**15, (16, 64), dtype=torch.int16)
    memory = torch.zeros(16 * 128, dtype=torch.uint8)
    memory[swizzled(torch.arange(len(memory)), 128)] = box.view(torch.uint8).flatten()
    start, length, claimed = 7, 11, 2**30
    extents, strides = (56, claimed, 2, 2**31, 2**31), (256, 128, 256, 2**34 - 256)
    tensor_map = driver.tensor_map(extents, strides, (64, 16, 1, 1, 1), 3, driver.HALF)
    settings = (0, claimed - length, 1, start + length, claimed, len(memory))
    output = driver.run("store_box", 32, memory, settings=settings, tensor_map=tensor_map)
    expected = torch.zeros(40, 2, 64)
    expected[start : start + length, 1, :56] = box[:length, :56]
    same(table(output, torch.int16, 40, 2, 64), expected)


def test_barrier_test_follows_the_phase(driver):
    need(driver, 90)
    got = table(driver.run("test_barrier", 32, torch.zeros(1)), torch.int32, 5, 2)
    assert got.tolist() == [[0, 1], [0, 1], [1, 0], [1, 0], [0, 1]]


def test_barriers_registers_and_bulk_add(driver):
    need(driver, 90)
    rows = small_integers(5, 128).float()
    got = table(driver.run("pipeline", 384, rows), torch.float32, 4, 128)
    pairs = torch.stack([torch.full((64,), 2.0), rows[-1].view(64, 2).sum(1)], 1)
    fours = torch.tensor([4.0, 8.0, 12.0, 0.0]).repeat(32, 1)
    fours[:, 3] = rows[-1].view(32, 4).sum(1)
    same(got, torch.stack([rows.sum(0), rows[-1], pairs.flatten(), fours.flatten()]))


def test_blocks_of_a_cluster_write_to_each_other(driver):
    need(driver, 90)
    values = torch.randint(2**20, (2, 2, 32), dtype=torch.int32)
    got = table(driver.run("exchange", 32, values, blocks=4, cluster=2), torch.int32, 2, 2, 32, 5)
    rank, others = torch.arange(2)[:, None].expand(2, 2, 32), values.flip(1)
    same(got, torch.stack([rank, rank * 0, rank * 0 + 2**24, others, others + 1], -1))


def test_a_multicast_box_reaches_both_blocks(driver):
    need(driver, 90)
    source = torch.randint(1, 2**15, (16, 64), dtype=torch.int16)
    tensor_map = driver.tensor_map((64, 16, 1, 1, 1), (128, 16, 16, 16), (64, 8, 1, 1, 1), 0)
    output = driver.run("multicast", 32, source, blocks=2, cluster=2, tensor_map=tensor_map)
    same(table(output, torch.int16, 2, 16, 64), source.expand(2, 16, 64))


def test_reductions(driver):
    values = torch.randint(2**32, (32,))
    got = driver.run("reductions", 32, values.int())
    assert got[:16].view(torch.int64).tolist() == [-3 * values.sum(), values.max()]


def test_a_counter_orders_ordinary_and_bulk_writes(driver):
    need(driver, 90)
    rows = small_integers(2, 32).float()
    got = driver.run("counter", 96, rows)
    same(table(got, torch.float32, 2, 32), rows.sum(0).expand(2, 32))
    assert table(got, torch.int32, 3, 32)[2, 0] == 3


def lay_out(memory, start, matrix, width, transposed):
    """Stores an operand's second step in panels `width` bytes wide. Returns its descriptor."""
    stored = (matrix.T if transposed else matrix).contiguous().view(torch.uint8)
    row, byte = torch.meshgrid(*map(torch.arange, stored.shape), indexing="ij")
    panel = 32 * width
    start += 16 * width if transposed else 32 % width
    memory[swizzled(start + byte // width * panel + row * width + byte % width, width)] = stored
    mode = {128: 1, 64: 2, 32: 3}[width]
    return mode << 30 | 8 * width // 16, (panel if transposed else 16) // 16 << 16 | start // 16


def multiply_twice(driver, name, a, b, width=128, transpose_a=False, transpose_b=False):
    memory = torch.full((32768,), 255, dtype=torch.uint8)
    settings = (
        *lay_out(memory, 0, a, width, transpose_a),
        *lay_out(memory, 16384, b, width, transpose_b),
    )
    data = torch.cat([memory, to_a_registers(a).flatten().view(torch.uint8)])
    return table(driver.run("wgmma_" + name, 128, data, settings=settings), torch.float32, 128, 48)


@pytest.mark.parametrize("width", [32, 64, 128])
@pytest.mark.parametrize(
    ("name", "dtype", "transpose_a", "transpose_b"),
    [
        ("plain", torch.bfloat16, False, False),
        ("transposed", torch.float16, True, True),
        ("registers", torch.bfloat16, False, True),
        ("fp8", torch.float8_e4m3fn, False, False),
    ],
)
def test_wgmma(driver, width, name, dtype, transpose_a, transpose_b):
    need(driver, 90)
    a, b = small_integers(64, 32 // dtype.itemsize), small_integers(96, 32 // dtype.itemsize)
    got = multiply_twice(driver, name, a.to(dtype), b.to(dtype), width, transpose_a, transpose_b)
    same(got, to_fragment(2 * a @ b.T))


def test_fp8_terms_are_cut_off_13_bits_below_the_largest(driver):
    need(driver, 90)
    sizes = (torch.randn(160, 32) * 2).exp2().clamp(2**-9, 400)
    a, b = (sizes * torch.randn_like(sizes).sign()).to(torch.float8_e4m3fn).split([64, 96])
    got = multiply_twice(driver, "fp8", a, b)

    def power(x):
        return x.abs().log2().floor().exp2()

    def cut(x, largest):
        unit = largest.clamp(min=2**-100) * 2**-13
        return (x / unit).trunc() * unit

    a, b = a.double()[:, None], b.double()
    largest = (power(a).clamp(min=2**-6) * power(b).clamp(min=2**-6)).amax(-1)
    sums = torch.zeros_like(largest)
    for _ in range(2):
        top = largest.maximum(power(sums))
        sums = cut(sums, top) + cut(a * b, top[..., None]).sum(-1)
        sums = cut(sums, power(sums))
    same(got, to_fragment(sums))
