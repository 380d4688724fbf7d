"""Every kind of array is either right or refused by name."""

import ctypes
import math
import mmap
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from backends import assert_close

import lossc
from lossc import losses

ROOT = Path(__file__).parents[1]
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((37, 45), "f"), RANDOM.integers(45, size=37)
CE = losses.cross_entropy


def unaligned(x):
    copy = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x[:0],
        lambda x: x[:1],
        np.asfortranarray,
        lambda x: np.flip(np.flip(x).copy()),
        lambda x: np.broadcast_to(x[0], x.shape),
        lambda x: x[::2],
        read_only,
    ],
)
def test_strides(make, backend):
    x = make(X)
    gradient = backend.agrees(CE, x, make(Y))[1]
    assert gradient.flags.f_contiguous if make is np.asfortranarray else gradient.flags.c_contiguous


@pytest.mark.parametrize("make", [unaligned, lambda x: x.astype(x.dtype.newbyteorder())])
def test_unaligned_and_byte_swapped(make):
    wanted = CE.value_and_grad(X, Y)
    np.testing.assert_equal(CE.value_and_grad(make(X), make(Y)), wanted)


@pytest.mark.parametrize(
    "dtype", ["int8", "int16", "int32", "uint8", "uint16", "uint32", "uint64", "bool"]
)
@pytest.mark.in_turns
def test_label_types(dtype, backend):
    backend.agrees(losses.nll_loss, X, Y.astype(dtype))


@pytest.mark.parametrize("real", "fd")
def test_any_byte_but_0_is_true(real):
    f = lossc.compile(
        "op f(x: float[N], y: int[N], z: float[N]):\n return x[n] + 2 * y[n] + z[n]"
    ).f
    flags = np.arange(203, dtype="u1") % 5 * 60
    found = f(np.zeros(203, real), flags.view(bool), flags.view(bool))
    np.testing.assert_array_equal(found, 3 * (flags > 0))


@pytest.mark.parametrize(
    ("dtype", "real"),
    [("i1", "f"), ("u1", "d"), ("i2", "d"), ("u4", "f"), ("i8", "f"), ("i8", "d")],
)
def test_integers_and_positions_convert_exactly(dtype, real):
    f = lossc.compile("""
        op f(x: float[N], y: int[N], z: float[N]):
            whole[n] = y[n]
            widened[n] = z[n]
            place[n] = n + x[n]
            output whole, widened, place
            return x[n] + y[n]
    """).f
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    y = random.integers(limits.min, limits.max, 203, dtype, endpoint=True)
    y >>= random.integers(limits.bits, size=203, dtype=dtype)
    y[:2] = limits.min, limits.max
    value, outputs = f(np.zeros(203, real), y, y, outputs=("whole", "widened", "place"))
    np.testing.assert_array_equal([value, outputs["widened"]], [y.astype(real)] * 2)
    np.testing.assert_array_equal([outputs["whole"], outputs["place"]], [y, np.arange(203)])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_conversions_round_to_nearest_even(dtype, backend):
    f = lossc.compile("op f(x: float[N], y: float[N]):\n return x[n] * y[n]").f
    with np.errstate(all="ignore"):
        every = (
            np.arange(0, 2**16, 1 if backend.array_type == () else 13).astype(np.uint16).view(dtype)
        )
        between = (
            every.astype("f").view(np.uint32) + np.uint32(2**12 if dtype is np.float16 else 2**15)
        ).view("f")
        for scale in (np.ones(len(every), "f"), between):
            _, gradient = backend(f.value_and_grad, every, scale)
            np.testing.assert_array_equal(gradient.astype("f"), scale.astype(dtype).astype("f"))
        np.testing.assert_array_equal(
            backend(f, every, np.ones(len(every), "f")), every.astype("f")
        )


def test_the_arithmetic_type():
    f = lossc.compile("loss f(x: float[N], s: float[]):\n return x[n] * s").f
    for x, s, wanted in [
        (X[0], 0.1, "f4"),
        (X[0], np.float64(1), "f8"),
        ([1, 2], 1, "f4"),
        ([1.0], 1, "f8"),
    ]:
        assert f(x, s).dtype == wanted
    assert f([1.0], 0.1) == 0.1
    assert f.value_and_grad([True, False], 3)[1].dtype == "f4"


def test_a_broadcast_input_gets_its_own_shape_of_gradient(backend):
    f = losses.binary_cross_entropy_with_logits
    backend.agrees(f, X, X > 0, X[:, :1], X[0], wrt=("weight", "pos_weight"))


def test_a_mean_is_corrected_when_something_was_ignored(backend):
    target = np.where(X > 1, -100, 0.5).astype("f")
    for y in (target, np.full_like(X, -100)):
        backend.agrees(losses.binary_cross_entropy_with_logits, X, y)


@pytest.mark.optimised
def test_offsets_past_two_billion_elements():
    memory = mmap.mmap(-1, 2**33 + 4096, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0))
    logits = np.ndarray((3, 45), "f", memory, strides=(2**32, 4))
    logits[...] = X[:3]
    np.testing.assert_equal(CE.value_and_grad(logits, Y[:3]), CE.value_and_grad(X[:3], Y[:3]))
    row = np.frombuffer(memory, np.uint8)[: 2**31 + 9]
    row[-2] = 7
    assert losses.nll_loss(row, 2**31 + 7) == -7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logits": X[0, 0]}, "logits.*at least 1 dim"),
        ({"target": Y[:, None]}, r"target.*\(37, 1\).*logits.*\(37, 45\)"),
        ({"target": Y * 1.0}, "'target' is declared int, but the array is float64"),
        ({"logits": X + 0j}, "logits.*complex"),
        ({"logits": [[1], [2, 3]]}, "'logits' cannot be made an array"),
        ({"logits": np.ma.array(X)}, "logits.*mask"),
        ({"weight": np.ones(3)}, r"weight.*does not broadcast to the shape \(45,\)"),
        ({"weight": None}, "weight.*leave out"),
        ({"axis": 2}, "'axis' must be from -2 to 1"),
        ({"ignore_index": 1.5}, "'ignore_index' must be a 64-bit integer"),
        ({"label_smoothing": "0.1"}, "'label_smoothing' must be a number"),
        ({"label_smoothing": math.nan}, "label_smoothing = nan"),
        ({"label_smothing": 0}, "did you mean 'label_smoothing'"),
        ({"reduction": "avg"}, "'reduction' must be one of"),
        ({"outputs": ("lsee",)}, "did you mean 'lse'"),
        ({"wrt": "target"}, "'wrt' names 'target'"),
        ({"cotangent": np.ones(3)}, "'cotangent' must have"),
        ({"out": np.empty(X.shape)}, "'out' must be float32"),
        ({"out": read_only(X)}, "'out' is read-only"),
        ({"out": X[::-1]}, "'out' overlaps 'logits'"),
        ({"out": torch.empty(X.shape)}, "'out' must be a NumPy array"),
        ({"logits": torch.tensor(X), "target": torch.empty(37, dtype=int, device="meta")}, "meta"),
        ({"target": np.full(37, 2**64 - 100, "uint64")}, r"target\[0\] is 18446744073709551516"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(lossc.InputError, match=message):
        CE.value_and_grad(**{"logits": X, "target": Y} | arguments)


def test_a_device_mix(emulated):
    with pytest.raises(lossc.InputError, match="'target' is a NumPy array on the CPU"):
        CE(emulated.send(X), Y)


def test_a_bad_label_is_named_before_anything_is_written():
    x, y = np.asfortranarray(X[:36].reshape(4, 9, 45)), np.asfortranarray(Y[:36].reshape(4, 9))
    before, y[2, 5] = x.copy(), 45
    with pytest.raises(lossc.InputError, match=r"target\[2, 5\] is 45.*\[0, 45\)"):
        CE.value_and_grad(x, y, out=x)
    np.testing.assert_array_equal(x, before)
    p = np.array([0.5, 0.5, 3], "f")
    with pytest.raises(lossc.InputError, match=r"input\[2\] is 3"):
        losses.binary_cross_entropy.value_and_grad(p, 0 * p, out=p)
    assert p.tolist() == [0.5, 0.5, 3]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("7 // y[n] + 7 % y[n]", r"y\[1\] is 0: integer division by zero"),
        ("int(x[n])", r"x\[1\] is nan: int\(\)"),
        ("0 * x[y[n] + 1]", r"y\[0\] is 1: a subscript of 'x'.*out of range"),
        ("x[n + 1] + x[n]", "out of range.*it is 2"),
    ],
)
def test_faults_in_the_data(body, message, backend):
    f = lossc.compile(f"op f(x: float[N], y: int[N]):\n return {body}").f
    with pytest.raises(lossc.InputError, match=message):
        backend(f, np.array([1, math.nan]), np.array([1, 0]))


def test_the_smallest_integer_over_minus_one_wraps(backend):
    f = lossc.compile("op f(a: int[N], b: int[N]):\n return a[n] // b[n] + a[n] % b[n]").f
    assert backend(f, np.array([-(2**63)]), np.array([-1])) == [-(2**63)]


@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss", "mse_loss", "listmle_loss"])
def test_out_may_be_the_input(name, backend):
    f, x = getattr(losses, name), backend.send(X.copy())
    rest = {"mse_loss": [X**2], "listmle_loss": []}.get(name, [Y])
    value, gradient = f.value_and_grad(x, *map(backend.send, rest), out=x)
    assert gradient is x
    assert_close(backend.fetch((value, x)), f.value_and_grad(X, *rest))


@pytest.mark.optimised
def test_in_place_with_zero_winning_reads_no_overwritten_element():
    f = lossc.compile(
        "loss f(x: float[N, C], y: float[N, C]):\n return sum(x[n, 0] * y[n, c] * x[n, c] for c)"
    ).f
    x, y = np.asfortranarray(RANDOM.standard_normal((2, 128, 3), "f").transpose(1, 2, 0)).transpose(
        2, 0, 1
    )
    x[::9, 0], y[::9, 1] = 0, np.inf
    wanted = f.value_and_grad(x, y, reduction="none")
    np.testing.assert_equal(f.value_and_grad(x, y, reduction="none", out=x), wanted)


def test_out_may_not_be_an_input_that_is_still_needed():
    f = lossc.compile("loss f(x: float[N]):\n return x[n] * x[N - 1 - n] ** 2").f
    with pytest.raises(lossc.InputError, match="'out' cannot be 'x'"):
        f.value_and_grad(x := X[0].copy(), out=x)


def test_recycled_memory_is_never_that_of_a_live_result():
    x = np.ones(2**21, "f")
    view = losses.mse_loss.value_and_grad(x, 0 * x, reduction="sum")[1][5:]
    tensor = losses.mse_loss.value_and_grad(torch.tensor(x), -x, reduction="sum")[1][5:]
    addresses = {losses.mse_loss.value_and_grad(x, x)[1].ctypes.data for _ in range(4)}
    assert (len(addresses), view.min(), tensor.min().item()) == (1, 2, 4)


HESSIANS = {
    "cross_entropy": (X[:3, :5], Y[:3] % 5, X[0, :5] ** 2),
    "tweedie_loss": (X[0, :5], X[1, :5] ** 2),
    "jsd_loss": (X[:2, :5], X[2:4, :5]),
    "listmle_loss": (X[:2, :5],),
    "dice_loss": (X[:3, :4].reshape(1, 3, 4), Y[None, :4] % 3),
    "clip_loss": (X[:3, :2], X[3:6, :2]),
}


@pytest.mark.parametrize("name", HESSIANS)
@pytest.mark.in_turns
def test_the_hessians_diagonal(name, backend):
    f, (x, *rest) = getattr(losses, name), HESSIANS[name]
    x = x.astype(float)
    gradient, hessian = backend(f.grad_and_hessian, x, *rest)
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    slopes = [
        (f.value_and_grad(x + h, *rest)[1] - f.value_and_grad(x - h, *rest)[1]).flat[i]
        for i, h in enumerate(steps)
    ]
    assert_close(gradient, f.value_and_grad(x, *rest)[1])
    np.testing.assert_allclose(hessian.ravel(), np.divide(slopes, 2e-6), 1e-6, 1e-9)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    # Transposed, also through a buffer; copied; used where it lies.
    [((300, 10), 1), ((300, 3), 1), ((300, 70), 1), ((10, 300), 0), ((3, 300), 0)],
)
@pytest.mark.optimised
def test_panels_of_short_rows_also_in_place(shape, axis, dtype, cpu):
    random = np.random.default_rng(0)
    x, y = random.normal(size=shape).astype(dtype), random.integers(shape[axis], size=300)
    _, wanted = cpu.agrees(losses.cross_entropy, x, y, axis=axis, reduction="sum")
    losses.cross_entropy.value_and_grad(x, y, axis=axis, reduction="sum", out=x)
    np.testing.assert_array_equal(x, wanted)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_rows_of_two_short_dimensions_also_in_place(dtype, cpu):
    f = lossc.compile("""
        loss f(x: float[N, J, D], y: float[N, J, D]):
            return mean(sqrt(sum((x[n, j, d] - y[n, j, d]) ** 2 for d)) for j)
    """).f
    random = np.random.default_rng(0)
    for joints, coordinates in [(17, 3), (1, 2), (20, 20)]:
        x, y = random.normal(size=(2, 300, joints, coordinates + 1)).astype(dtype)
        for own in (x[..., 1:].copy(), x[..., 1:], x[..., 1:].swapaxes(1, 2).copy().swapaxes(1, 2)):
            _, wanted = cpu.agrees(f, own, y[..., 1:], reduction="sum")
            f.value_and_grad(own, y[..., 1:], reduction="sum", out=own)
            np.testing.assert_array_equal(own, wanted)


def test_folds_within_a_row_beside_a_fold_across_the_rows(cpu):
    f = lossc.compile("""
        loss f(x: float[N, P, D], y: float[N, Q, D]):
            near[n, q, d] = sum(tanh(x[n, p, d] - y[n, q, d]) for p)
            spread[n, q] = sum(sin(near[n, q, d] - sum(near[n, k, d] for k)) for d)
            return sum(sin(mean(spread[n, q] for n)) for q)
    """).f
    cpu.agrees(f, *np.random.default_rng(0).normal(size=(2, 200, 4, 3)))


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_short_runs_in_a_group_also_in_place(dtype, backend):
    f, random = losses.binary_cross_entropy_with_logits, np.random.default_rng(0)
    x = random.normal(size=(30, 31, 7)).astype(dtype)[:, :29, 1:6]
    y, weights = random.random(x.shape).astype(dtype), random.random(5).astype(dtype)
    backend.agrees(f, x, y, weight=y[:, :, :1], pos_weight=weights, reduction="none")
    wanted = backend.agrees(f, x, y, pos_weight=weights, reduction="sum")
    own = backend.send(x)
    found = f.value_and_grad(
        own, backend.send(y), pos_weight=backend.send(weights), reduction="sum", out=own
    )
    assert_close(backend.fetch(found), wanted)


@pytest.mark.parametrize("shape", [(300, 3), (7000, 10), (130, 47)])
def test_an_elementwise_loss_over_a_few_classes(shape, backend):
    f = lossc.compile("""
        loss f(x: float[N, C], y: float[N, C], w: float[C]):
            return w[c] * softplus(x[n, c]) - x[n, c] * y[n, c] where y[n, c] > -1
    """).f
    x, y = np.random.default_rng(0).standard_normal((2, *shape), "f")
    backend.agrees(f, x, y, y[0], wrt=("x", "w"))


@pytest.mark.parametrize("shape", [(2, 9, 2**18 + 80), (2, 2**12, 2**10), (2, 2**8, 2**14 + 3)])
@pytest.mark.optimised
def test_a_result_that_goes_around_the_cache_is_the_same_as_its_parts(shape):
    random, axis = np.random.default_rng(0), 1 if shape[1] < 10 else 2
    x, y = random.standard_normal(shape, "f"), random.integers(9, size=(2, shape[3 - axis]))
    whole, *parts = (
        losses.cross_entropy.value_and_grad(x[i], y[i], axis=axis, reduction="sum")[1]
        for i in (slice(2), slice(1), slice(1, 2))
    )
    np.testing.assert_array_equal(whole, np.concatenate(parts))


@pytest.mark.parametrize(
    ("name", "wrt"),
    [
        ("cross_entropy", "logits"),
        ("jsd_loss", ("student", "teacher")),
        ("listmle_loss", "score"),
        ("cosine_embedding_loss", ("input1", "input2")),
    ],
)
def test_rows_that_go_out_during_the_next_row(name, wrt, cpu, monkeypatch):
    monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} '-DLC_IS_LARGE(bytes)=1'")
    f, random = getattr(lossc.load(ROOT / "specs" / f"{name}.loss"), name), np.random.default_rng(0)
    for shape in [(16, 256), (70, 1031), (3, 7, 2500)]:
        x, y = random.standard_normal((2, *shape), "f")
        labels = np.where(y[..., 0] > 0.5, -100, random.integers(256, size=shape[:-1]))
        pairs = [y, np.where(labels < 0, -1, 1).astype("f")]
        rest = {"cross_entropy": [labels], "jsd_loss": [y], "listmle_loss": []}.get(name, pairs)
        cpu.agrees(f, x, *rest, wrt=wrt)
        _, wanted = cpu.agrees(f, x, *rest)
        for out in (unaligned(y), np.zeros((*shape[:-1], shape[-1] + 3), "f")[..., 3:], x):
            f.value_and_grad(x, *rest, out=out)
            np.testing.assert_array_equal(out, wanted)


@pytest.mark.parametrize("shape", [(40, 128), (40, 257), (2, 20, 1000), (17, 2**18)])
def test_rows_of_one_pass_that_go_out_around_the_cache(shape, cpu, monkeypatch):
    monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} '-DLC_IS_LARGE(bytes)=1'")
    f = lossc.compile("""
        loss f(x: float[*N, C], y: int[*N]):
            return sum((x[n, c] - (c == y[n])) ** 2 for c) where y[n] >= 0
    """).f
    random = np.random.default_rng(0)
    x, y = random.standard_normal(shape, "f"), random.integers(-50, 100, shape[:-1])
    wanted = 2 * (x - (np.arange(shape[-1]) == y[..., None])) * (y >= 0)[..., None]
    for out in (np.empty_like(x), unaligned(x), x):
        f.value_and_grad(x, y, reduction="sum", out=out)
        np.testing.assert_array_equal(out, wanted)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_short_rows_that_go_out_around_the_cache(dtype, cpu, monkeypatch):
    monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} '-DLC_IS_LARGE(bytes)=1'")
    f, random = (
        lossc.load(ROOT / "specs" / "cross_entropy.loss").cross_entropy,
        np.random.default_rng(0),
    )
    for classes in (2, 3, 10, 100):
        x, y = random.normal(size=(777, classes)).astype(dtype), random.integers(classes, size=777)
        _, wanted = cpu.agrees(f, x, y)
        lines = np.empty(x.size + 16, dtype)
        lines = lines[-lines.ctypes.data % 64 // x.itemsize :][: x.size].reshape(x.shape)
        for out in (lines, unaligned(x), x):
            f.value_and_grad(x, y, out=out)
            np.testing.assert_array_equal(out, wanted)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_ragged_row_takes_nothing_from_beyond_its_end(order, dtype, cpu):
    x = np.random.default_rng(0).normal(size=(9, 201)).astype(dtype)
    y, size = np.array([0, -100, 200, -100, 5, 6, 7, -100, 8]), -(-x.nbytes // mmap.PAGESIZE) + 1
    pages = np.frombuffer(mmap.mmap(-1, size * mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(pages[-mmap.PAGESIZE :].ctypes.data)
    assert ctypes.CDLL(None).mprotect(fence, mmap.PAGESIZE, 0) == 0
    own = pages[: -mmap.PAGESIZE][-x.nbytes :].view(dtype).reshape(x.shape)[::order]
    own[...] = np.where(y[:, None] < 0, np.nan, x)
    np.testing.assert_equal(CE.value_and_grad(own, y), cpu.agrees(CE, x, y))


def test_shifted_reads_that_several_phases_share(cpu):
    f = lossc.compile("""
        loss f(x: float[N, N], bin: int[N]):
            count[k in range(N)] = sum(x[n, 0] for n if bin[n] == k)
            y[n in range(N - 1)] = softplus(x[n, n + 1]) * softplus(count[n + 1] - count[n])
            return y[n]
    """).f
    random = np.random.default_rng(0)
    cpu.agrees(f, random.normal(size=(70, 70)), random.integers(70, size=70))


def test_large_temporaries_in_reused_memory():
    x = np.random.default_rng(0).standard_normal(2**21, "f")
    wanted = (np.logaddexp.accumulate(x[::-1], dtype=float)[::-1] - x).sum()
    first, second = (losses.listmle_loss.value_and_grad(x) for _ in range(2))
    np.testing.assert_allclose(first[0], wanted, 1e-6)
    np.testing.assert_array_equal(first[1], second[1])


def test_a_like_call_with_other_types_is_not_mistaken_for_the_last():
    x = np.array([2**40 + 1, 1])
    for array in (x, x.astype("f"), x, x.astype(">i8"), x[::-1]):
        assert losses.cumsum(array).tolist() == np.cumsum(array).tolist()


def test_a_repeated_call_takes_its_own_arrays_in_any_order_and_names_a_fault():
    a, b = np.array([1.0, 2.0]), np.array([4.0, 8.0])
    gradients = [
        losses.mse_loss.value_and_grad(target=t, wrt="target", input=x)[1]
        for t, x in [(a, b), (b, a), (a, a)]
    ]
    assert np.array(gradients).tolist() == [[-3, -6], [3, 6], [0, 0]]
    assert CE(target=np.array([0]), logits=np.zeros((1, 2))) == pytest.approx(np.log(2))
    with pytest.raises(lossc.InputError, match=r"target\[0\] is 2"):
        CE(target=np.array([2]), logits=np.zeros((1, 2)))


PAIRS = lossc.compile("""
loss near(x: float[*N, D]):
    distance[i, j] = sum((x[i, d] - x[j, d]) ** 2 for d)
    return sum(exp(-distance[i, j]) for j)
""")


@pytest.mark.parametrize("shape", [(3, 4, 120), (9, 6, 3)])
def test_two_indices_that_walk_one_group(shape, backend):
    x = np.random.default_rng(0).normal(size=shape) / 10
    backend.agrees(PAIRS.near, x)
    backend.agrees(PAIRS.near, x[:, :3])
