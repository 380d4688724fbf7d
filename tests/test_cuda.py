"""The CUDA back end's own paths. Most tests elsewhere also run on it."""

import ctypes
import importlib.util
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import emulation
import ml_dtypes
import numpy as np
import pytest
from backends import assert_close

import lossc
from lossc import compiler, losses
from lossc.cli import main
from lossc.runtime import driver, teams, toolchain
from lossc.runtime.sources import library_names
from lossc.runtime.variant import value_and_gradients
from lossc.tools import variants

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
RANDOM = np.random.default_rng(0)
NEAREST = lossc.compile("""
    loss f(x: float[N, D], centre: float[K, D]):
        return min(sum((x[n, d] - centre[k, d]) ** 2 for d) for k)
""").f


def sources(name, dtype="float32", layout=None):
    f = NEAREST if name == "nearest" else getattr(losses, name)
    variant = variants.variant(f.signature, variants.Wish("cuda", dtype), layout=layout)
    variant = variants.with_sized_products(f.signature, variant)
    return [source for source, _ in compiler.generate(f.provider.spec, f.signature, variant)[0]]


def nvcc(texts, folder, *flags):
    """Compiles many kernels in one run, since starting nvcc takes longer than a kernel does."""
    whole = "#include <math.h>\n#include <stdint.h>\n#include <string.h>\n"
    for number, text in enumerate(texts):
        own = re.sub(r"\b(lc|LC)_", rf"\g<1>{number}_", text).replace('extern "C" ', "")
        whole += f"namespace variant{number} {{\n{own}\n}}\n"
    (folder / "all.cu").write_text(whole)
    subprocess.run(
        ["nvcc", *toolchain.NVCC_FLAGS, *flags, "all.cu", "-o", "built"], cwd=folder, check=True
    )
    return (folder / "built").read_bytes()


@needs_nvcc
@pytest.mark.parametrize("share", range(3))
def test_library_kernels_compile(share, tmp_path, request):
    step = 3 if request.config.getoption("--thorough") else 9  # the emulation compiles them all
    names = [*library_names()[share::step], *["nearest"] * (share == 1)]
    texts = [source for name in names for source in sources(name)]
    name, dtype = [("cross_entropy", "bfloat16"), ("cumsum", "float64"), ("dice_loss", "float16")][
        share
    ]
    for layout in variants.layouts(getattr(losses, name).signature, "cuda")[:4]:
        texts += sources(name, dtype, layout)
    has_quick_mode = "--Ofast-compile" in subprocess.check_output(["nvcc", "--help"], text=True)
    # No code differs between these two, so they share the slow front end.
    built = nvcc(
        texts,
        tmp_path,
        "--fatbin",
        "--no-compress",
        "--Ofast-compile=max" if has_quick_mode else "-Xptxas=-O0",
        "-gencode=arch=compute_80,code=[sm_80,sm_90]",
    )
    assert built.count(b"\x7fELF") == 2


@needs_nvcc
def test_rows_move_in_16_byte_pieces_through_shared_memory(tmp_path):
    code = nvcc(sources("cross_entropy", "bfloat16"), tmp_path, "--ptx", "-arch=sm_90").decode()
    for instruction in (
        "cp.async.cg.shared.global",
        "cp.async.bulk.prefetch.L2",
        "max.bf16x2",
        r"ld\.v[24]",
        r"st\.global\.cs\.v4",
        "shfl.sync.bfly",
    ):
        assert re.search(instruction, code), instruction


@needs_nvcc
def test_a_card_without_asynchronous_copies_has_kernels_too(tmp_path):
    code = nvcc(sources("cross_entropy", "bfloat16"), tmp_path, "--ptx", "-arch=sm_75").decode()
    assert "shfl.sync.bfly" in code
    assert not re.search(r"cp\.async|bf16x2|max\.NaN", code)


@needs_nvcc
def test_the_driver_declarations_match_the_toolkit(emulated_driver):
    ffi = emulated_driver[0].ffi
    names = re.findall(r"int (cu\w+)\(", driver._DECLARATIONS)
    checks = "".join(f"void *p{name} = (void *){name};\n" for name in names)
    for constant, value in [
        ("CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT", driver._PROCESSORS),
        ("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR", driver._MAJOR),
        ("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR", driver._MINOR),
        ("CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", driver._MOST_SHARED_BYTES),
        ("CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH", driver._HAS_CLUSTERS),
        ("CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION", driver._CLUSTER_SHAPE),
        ("sizeof(CUlaunchAttribute)", ffi.sizeof("attribute")),
        ("offsetof(CUlaunchAttribute, value.clusterDim.x)", ffi.offsetof("attribute", "x")),
        ("offsetof(CUlaunchConfig, numAttrs)", ffi.offsetof("configuration", "attribute_count")),
        ("CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES", driver._MAX_DYNAMIC_SHARED_BYTES),
    ]:
        checks += f"static_assert({constant} == {value});\n"
    assert toolchain.compile_cuda(f"#include <cuda.h>\n{checks}", "sm_80").startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [
        (300, 10, "float32"),  # a thread for each row
        (6567, 10, "float32"),  # in registers, by way of shared memory
        (3131, 21, ml_dtypes.bfloat16),
        (16390, 4, "float32"),  # several rows a thread
        (21, 100, "float32"),  # several teams in a warp
        (3, 4096, ml_dtypes.bfloat16),  # a block for each row
        (3, 50257, np.float16),  # rows that start off a 16-byte boundary
        (2, 262144, ml_dtypes.bfloat16),  # more than shared memory holds
        (1, 2**19 + 3, "float32"),  # one row over many blocks
    ],
)
def test_row_schedules(rows, width, dtype, cuda):
    x, y = (3 * RANDOM.normal(size=(rows, width))).astype(dtype), RANDOM.integers(width, size=rows)
    y[1::3] = -100
    cuda.agrees(losses.cross_entropy, x, y, cotangent=np.float32(500))


@pytest.mark.parametrize("classes", [3, 21])
def test_short_rows_across_memory_and_their_column_sums(classes, cuda):
    x = RANDOM.standard_normal((2, classes, 35000 // classes), "f")
    y = RANDOM.integers(classes, size=x[:, 0].shape)
    cuda.agrees(losses.dice_loss, x, y)
    cuda.agrees(losses.cross_entropy, x, y, RANDOM.random(classes, "f"), axis=1)


@pytest.mark.parametrize("classes", [3, 10])
def test_zero_wins_in_a_few_short_rows_that_are_overwritten(classes, cuda):
    f = lossc.compile("""
        loss f(x: float[N, C], bias: float[C]):
            log_p[n, c] = x[n, c] + bias[c] - logsumexp(x[n, k] + bias[k] for k)
            return sum(exp(log_p[n, c]) * log_p[n, c] for c)
    """).f
    x, bias = RANDOM.standard_normal((22001, classes), "f"), RANDOM.standard_normal(classes, "f")
    x[::100, 1] = -np.inf
    wanted = f.value_and_grad(np.float64(x), bias, wrt=("x", "bias"))
    x, bias = cuda.send(x), cuda.send(bias)
    found = f.value_and_grad(x, bias, wrt=("x", "bias"), out=(x, cuda.send(np.zeros(classes, "f"))))
    assert_close(cuda.fetch(found), wanted)


@pytest.mark.parametrize("width", [40, 2500, 29000])  # part of a warp; a block; off the chip
def test_scans_along_a_row(width, cuda):
    x = RANDOM.standard_normal((2, width), "f")
    found = cuda(losses.listmle_loss.value_and_grad, x)
    assert_close(found, losses.listmle_loss.value_and_grad(x.astype(float)))


def launches_of(f, *arrays):
    names = [parameter.name for parameter in f.signature.tensors]
    given = dict(zip(names, map(emulation.Array.of, arrays), strict=False))
    request = value_and_gradients("mean", (), (names[0],))
    options = {option.name: option.default for option in f.signature.options}
    call = f.prepare(emulation.LIBRARIES["emulation"], request, given, options | {"axis": -1}, {})
    return call.bound.launch.launches


@pytest.mark.parametrize(("shape", "is_long"), [((66, 1001), True), ((660, 101), False)])
def test_long_rows_have_blocks_to_themselves(shape, is_long, emulated):
    f, x = losses.listmle_loss, RANDOM.standard_normal(shape, "f")
    assert (launches_of(f, x).steps[1].teams == 1) == is_long
    assert_close(emulated(f.value_and_grad, x), f.value_and_grad(x.astype(float)))


def test_only_what_gains_from_it_leaves_the_usual_launch(emulated):
    spec = lossc.compile("""
        loss rough(x: float[T, D], w: float[T]):
            spent[t in T] = sum(w[s] for s if s <= t)
            return mean(spent[t] * (x[t + 1, d] - x[t, d]) ** 2 for t in range(T - 1))

        loss beside(x: float[N, D], z: float[M, K]):
            return sum(x[n, d] ** 2 for d) * sum(max(z[m, k] for k) for m)
    """)
    x = np.ones((300, 1024), "f")
    kernels = launches_of(spec.rough, x, x[:, 0]).plan.kernels
    assert {kernel.outer[-1] for kernel in kernels if len(kernel.outer) == 2} == {"D"}
    kernels = launches_of(spec.beside, x, np.ones((5000, 3), "f")).plan.kernels
    assert {kernel.has_long_lanes for kernel in kernels if "K" in kernel.inner} == {False}


def test_two_rows_that_fill_the_shared_memory_get_enough_threads(emulated):
    x = np.ones((8, 16384), "f")
    step = launches_of(losses.distillation_loss, x, x).steps[1]
    assert (step.shared_bytes // 1024, step.team) == (64, 256)
    assert step.slices == 2


def test_a_few_tall_columns_are_scanned_and_folded_by_many_threads(emulated):
    x, y = RANDOM.standard_normal((2000, 40), "f").T, RANDOM.integers(2000, size=40)
    for f, inputs in [(losses.listmle_loss, [x]), (losses.cross_entropy, [x, y])]:
        steps = [step for step in launches_of(f, *inputs).steps if step.function != "prepare"]
        assert steps[0].blocks * steps[0].team * steps[0].teams > 10 * len(x)
        wanted = f.value_and_grad(x.astype(float), *inputs[1:])
        assert_close(emulated(f.value_and_grad, *inputs), wanted)


COLUMNS = lossc.compile("""
    loss scaled(scale: float[D], x: float[B, N, D], shift: float[N]):
        return (scale[d] * x[b, n, d] - shift[n]) ** 2

    loss shifted(bias: float[C], x: float[N, C], target: int[N]):
        return log(sum(exp(x[n, c] + bias[c]) for c)) - x[n, target[n]] - bias[target[n]]

    loss ranges(x: float[N, *D]):
        return (max(x[n, d] for n) - min(x[n, d] for n)) * mean(x[n, d] ** 2 for n)
""")


@pytest.mark.parametrize(("rows", "columns"), [(0, 50), (701, 50), (261, 1027)])
def test_folds_down_columns(rows, columns, cuda):
    x = RANDOM.standard_normal((2, rows, columns), "f")
    scale, shift = RANDOM.standard_normal(columns, "f"), RANDOM.standard_normal(rows, "f")
    cuda.agrees(COLUMNS.scaled, scale, x, shift, wrt=("scale", "x", "shift"))
    if rows:
        cuda.agrees(COLUMNS.ranges, x.astype(np.float16).transpose(1, 0, 2))


def test_column_totals_stay_in_registers(emulated):
    plan = launches_of(COLUMNS.ranges, np.ones((300, 1027), "f")).plan
    assert plan.kernels[0].folds_columns


def test_a_bias_over_wide_rows_is_summed_down_the_columns(emulated):
    x, y = RANDOM.standard_normal((70, 1003)).astype(np.float16), RANDOM.integers(1003, size=70)
    bias = RANDOM.standard_normal(1003, "f")
    assert any(k.folds_columns for k in launches_of(COLUMNS.shifted, bias, x, y).plan.kernels)
    emulated.agrees(COLUMNS.shifted, bias, x, y, wrt=("bias", "x"), cotangent=np.float32(500))
    f = losses.linear_cross_entropy
    variant = variants.variant(f.signature, variants.Wish("cuda", wrt=("hidden", "bias")))
    plans = [plan for _, plan in compiler.generate(f.provider.spec, f.signature, variant)[0]]
    (sweep,) = (plan for plan in plans if any(k.folds_columns for k in plan.kernels))
    assert any("$tile" in source for _, source in sweep.overwrites)


def test_a_tiny_call_is_one_launch(emulated, emulated_driver, monkeypatch):
    monkeypatch.setattr(teams, "_TINY_WORK", 2**13)
    launches = ctypes.c_int.in_dll(emulated_driver[1], "launch_count")
    before = launches.value
    emulated.agrees(losses.cross_entropy, RANDOM.standard_normal((64, 10), "f"), np.arange(64) % 10)
    assert launches.value == before + 1


def test_a_call_repeats_only_if_the_device_finds_it_wanted(emulated):
    x, f = emulated.send(np.float32([1, 2, 3])), losses.mse_loss
    arrays = {"input": x, "target": emulated.send(np.zeros(3, "f"))}
    library, request = emulation.LIBRARIES["emulation"], value_and_gradients("sum", (), ("input",))
    call = f.prepare(library, request, arrays, {}, {})
    _, gradient = call.run(library, arrays, {})
    x[...] = 5
    for is_wanted, wanted in [(False, [2, 4, 6]), (True, [10, 10, 10])]:
        call.repeat(
            library, arrays, {request.results[1]: gradient}, emulated.send(np.array(is_wanted))
        )
        assert gradient.tolist() == wanted


@pytest.mark.parametrize(("width", "extra"), [(9001, 0), (9001, 2), (60001, 0)])
def test_a_team_loads_a_row_while_it_finishes_the_last(width, extra, cuda, monkeypatch):
    monkeypatch.setattr(teams.Launches, "_tasks", lambda *_: 1)
    x = RANDOM.standard_normal((2, 4, width + extra), "f")[:, :3, :width]
    y = np.array([[1, 2, -100], [3, 4, -100]])
    cuda.agrees(losses.cross_entropy, x, y)
    cuda.agrees(losses.cross_entropy, x, y, method="__call__", reduction="none")


@pytest.mark.parametrize(("width", "dtype"), [(300, np.float16), (30003, "float32")])
def test_a_row_is_overwritten_while_the_next_two_inputs_load(width, dtype, cuda, monkeypatch):
    monkeypatch.setattr(teams.Launches, "_tasks", lambda *_: 1)
    pair = RANDOM.standard_normal((2, 5, width)).astype(dtype)
    student, teacher = map(cuda.send, pair)
    found = losses.jsd_loss.value_and_grad(student, teacher, cotangent=500.0, out=student)
    wanted = losses.jsd_loss.value_and_grad(*pair.astype(float), cotangent=500.0)
    assert_close(cuda.fetch(found), wanted)


@pytest.mark.parametrize("slices", [1, 2, 8])
def test_a_cluster_shares_a_row_that_it_overwrites(slices, cuda, monkeypatch):
    monkeypatch.setattr(teams.Launches, "_tasks", lambda *_: 2)
    monkeypatch.setattr(teams, "_power_of_two", lambda _, most: slices if most == 8 else 64)
    f, x = lossc.load("cross_entropy").cross_entropy, RANDOM.standard_normal((5, 60003), "f")
    y, logits = np.array([0, 60002, -100, 30016, 7]), cuda.send(x.copy())
    found = f.value_and_grad(logits, cuda.send(y), out=logits)
    assert_close(cuda.fetch(found), losses.cross_entropy.value_and_grad(x.astype(float), y))
    (call,) = f._calls.values()
    assert max(step.slices for step in call.bound.launch.launches.steps) == slices


@pytest.mark.parametrize("wrt", [("t",), ("x", "t")])
def test_a_gradient_overwrites_the_number_that_skips_its_row(wrt, cuda):
    f = lossc.compile("""
        loss f(x: float[N, C], t: float[N]):
            return (logsumexp(x[n, c] for c) - t[n]) ** 2 where t[n] >= 0
    """).f
    x, t = RANDOM.standard_normal((3, 70001), "f"), np.float32([-1, 2, -1])
    wanted, given = f.value_and_grad(x, t, wrt=wrt), {"x": cuda.send(x), "t": cuda.send(t)}
    found = f.value_and_grad(**given, wrt=wrt, out=tuple(map(given.get, wrt)))
    assert_close(cuda.fetch(found), wanted)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_the_peak_of_a_16_bit_row_at_every_place_in_a_vector(dtype, cuda):
    x = np.full((11, 200), -3000, dtype)
    x[range(9), range(192, 183, -1)] = -1000
    x[8, :99], x[9, 77], x[10, 78] = -np.inf, np.nan, 3000
    cuda.agrees(losses.cross_entropy, x, np.full(11, 199), reduction="none")


def test_two_staged_inputs_with_different_alignments(cuda):
    student, teacher = RANDOM.standard_normal((2, 3, 2051), "f")
    cuda.agrees(losses.jsd_loss, student[:, :2050], teacher[:, 1:])


def test_elementwise_over_many_blocks_and_a_sliced_batch(cuda):
    x = RANDOM.standard_normal((3, 50, 200), "f")
    cuda.agrees(losses.sigmoid_focal_loss, x[:, :-1], (x[:, 1:] > 0).astype(np.float16))


def test_bad_data_gives_nan_where_it_reaches(cuda, monkeypatch):
    monkeypatch.delenv("LOSSC_CHECK", raising=False)
    x, y = RANDOM.standard_normal((3, 40), "f"), np.array([1, 10**12, -100])
    value, gradient = cuda(losses.cross_entropy.value_and_grad, x, y)
    assert np.isnan(value)
    assert np.isnan(gradient).all(1).tolist() == [False, True, False]
    value, gradient = cuda(losses.linear_cross_entropy.value_and_grad, x, x, y, wrt="weight")
    assert np.isnan(value)
    assert np.isnan(gradient).all()


def test_a_call_uses_the_arrays_stream_and_never_waits(emulated, emulated_driver, monkeypatch):
    monkeypatch.delenv("LOSSC_CHECK", raising=False)
    waits, stream = (
        ctypes.c_int.in_dll(emulated_driver[1], name) for name in ("wait_count", "last_stream")
    )
    before = waits.value
    with ThreadPoolExecutor(1) as pool:  # a thread with no current context
        pool.submit(
            emulated.agrees, losses.cross_entropy, np.ones((2, 40), "f"), np.arange(2)
        ).result()
    assert (waits.value, stream.value) == (before, emulation.STREAM)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("= total;\n  __syncthreads();", "= total;"),
        ("step /= 2", "step /= 4"),
        ("  lc_await_stage();\n      lc_team_barrier();", "  lc_team_barrier();"),
    ],
)
def test_the_emulation_catches_a_wrong_kernel(right, wrong, emulated, monkeypatch, tmp_path):
    monkeypatch.setenv("LOSSC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        toolchain,
        "compile_cuda",
        lambda text, _: emulation.compile_for_host(text.replace(right, wrong), _),
    )
    with pytest.raises((AssertionError, lossc.BuildError), match=r"Not equal|deadlock"):
        emulated.agrees(
            lossc.load("cross_entropy").cross_entropy, RANDOM.normal(size=(4, 4096)), np.arange(4)
        )


@pytest.mark.gpu
@pytest.mark.parametrize("package", ["cupy", "pycuda"])
def test_other_array_libraries(package, gpu):
    library = pytest.importorskip(package)
    if package == "pycuda":
        importlib.import_module("pycuda.autoprimaryctx")
    send = (
        library.asarray if package == "cupy" else importlib.import_module("pycuda.gpuarray").to_gpu
    )
    x, y = RANDOM.standard_normal((5, 300), "f"), np.arange(5)
    found = losses.cross_entropy.value_and_grad(send(x), send(y), 2.0)
    assert_close(tuple(result.get() for result in found), losses.cross_entropy.value_and_grad(x, y))


@pytest.mark.gpu
def test_the_bench_command_on_a_device(gpu, capsys):
    sizes = ["--shape", "N=512", "C=1000"]
    assert main(["bench", "cross_entropy", *sizes, "--device", "cuda", "--dtype", "bfloat16"]) == 0
    assert re.search(r"checked: within.*lossc, autograd .* x floor", capsys.readouterr().out, re.S)
