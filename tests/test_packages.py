"""The commands, compiled packages and the wheel."""

import ast
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import emulation
import numpy as np
import pytest
from backends import assert_close

import lossc
from lossc import losses
from lossc.cli import main
from lossc.runtime import toolchain
from lossc.runtime.artifact import best_machine
from lossc.runtime.package import open_package, this_platform
from lossc.runtime.variant import value_and_gradients
from lossc.tools import variants

ROOT = Path(__file__).parents[1]
# Names that C, CUDA or Python's stubs use, and text that would end a comment or a string.
AWKWARD = r'''
loss double(int: float[*NULL, N], threadIdx: int[*NULL], n: float[N] = 1, float: float = 2, self: bool = false):
    """Ends */ a comment, "quotes" \n and {{ braces }} \"""
    require float >= 0, "no */ \"negative\" %s \\"
    größe[i] = n[threadIdx[i]] * int[i, threadIdx[i]]
    lc_exp[i] = -größe[i] if self else größe[i]
    output lc_exp
    return float * lc_exp[i]
'''


def run(code, folder, **variables):
    environment = os.environ | {"PYTHONPATH": str(folder), "CC": "no-such-compiler"} | variables
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )


def compiled(folder, text, *flags):
    (folder / "mine.loss").write_text(text)
    assert (
        main(
            ["compile", str(folder / "mine.loss"), "-o", str(folder), "--dtype", "float32", *flags]
        )
        == 0
    )
    return folder / "mine"


SMALL = "loss f(x: float[N]):\n    return x[n] ** 2\n"


def test_a_package_serves_any_call_without_a_compiler(tmp_path):
    assert main(["compile", "cross_entropy", "-o", str(tmp_path), "--dtype", "float32"]) == 0
    code = f"""if True:
        import pickle, sys, numpy as np, pytest, torch, lossc
        from cross_entropy import cross_entropy as f
        assert f([[0, 0]], [1]) == np.float32(np.log(2)) and "lark" not in sys.modules
        sys.path.append({str(ROOT / "tests")!r})
        from backends import Backend
        cpu, random = Backend(lambda x: x, ()), np.random.default_rng(0)
        for shape, axis in [((3, 70), 1), ((70, 3), 1), ((2, 3, 4, 20), 1), ((70000,), 0), ((50,), 0)]:
            x, classes = random.standard_normal(shape, "f"), shape[axis]
            y = np.asarray(random.integers(classes, size=np.delete(shape, axis)), "i4")
            for reduction in ("none", "sum", "mean", "batchmean"):
                for options in (
                    dict(),
                    dict(label_smoothing=0.2, weight=random.random(classes, "f")),
                    dict(softcap=3, z_loss=0.1, ignore_index=1),
                ):
                    for method in ("__call__", "value_and_grad"):
                        cpu.agrees(f, x, y, axis=axis, reduction=reduction, method=method, **options)
        tensor = torch.tensor(x, requires_grad=True)
        (3 * pickle.loads(pickle.dumps(f))(tensor, y, reduction="none")).backward()
        np.testing.assert_allclose(tensor.grad, 3 * f.value_and_grad(x, y, out=x)[1], 1e-5)
        half = cpu.agrees(f, x.astype("float16"), y, random.random(classes, "f"))[1]
        assert half.dtype == "float16"
        with pytest.raises(lossc.BuildError, match="no C compiler"):
            f(x, y, outputs="lse")
    """
    done = run(code, tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]


def test_awkward_names_and_text_stay_harmless(tmp_path, emulated):
    folder = compiled(tmp_path, AWKWARD, "--outputs", "lc_exp")
    code = "import mine; print(mine.double([[1, 5]], [1], outputs='lc_exp')[0], repr(mine.double.signature.doc))"
    doc = r'Ends */ a comment, "quotes" \n and {{ braces }} ' + "\\"
    assert run(code, tmp_path).stdout == f"10.0 {doc!r}\n"
    stub = ast.parse((folder / "__init__.pyi").read_text())
    assert doc in [node.value for node in ast.walk(stub) if isinstance(node, ast.Constant)]
    subprocess.run(["cc", "-fsyntax-only", folder / "mine.c"], check=True)
    assert (
        emulated(lossc.compile(AWKWARD).double, np.array([[1.0, 5]]), np.array([1]), self=True)
        == -10
    )


def test_a_package_of_a_matrix_product_and_of_integers(tmp_path):
    compiled(
        tmp_path,
        "op f(a: float[N, H], b: float[V, H]):\n return sum(a[n, h] * b[v, h] for h)\n"
        "op g(x: number[N]):\n return 2 * x[n]",
    )
    code = "import mine; print(mine.f.value_and_grad([[1, 2]], [[3, 4]]), mine.g([2**60]))"
    assert run(code, tmp_path).stdout.split() == [
        "(array([[11.]],",
        "dtype=float32),",
        "array([[3.,",
        "4.]],",
        "dtype=float32))",
        f"[{2**61}]",
    ]


def test_a_package_gives_its_gradients_in_any_order(tmp_path):
    compiled(tmp_path, "loss f(a: float[], b: float[]):\n return a * b", "--wrt", "a,b")
    code = "import mine; print(*mine.f.value_and_grad(2, 3, wrt=('b', 'a'))[1])"
    assert run(code, tmp_path).stdout.split() == ["2.0", "3.0"]


def test_a_package_on_another_machine_damaged_or_from_the_future(tmp_path):
    folder, code = compiled(tmp_path, SMALL), "import mine; print(mine.f([3]))"
    if toolchain.instruction_sets()[0] != "baseline":
        assert "the package was built for avx" in run(code, tmp_path, LOSSC_ISA="baseline").stderr
        assert run(code, tmp_path, LOSSC_ISA="baseline", CC="cc").stdout == "9.0\n"
    for binary in (folder / "kernels").iterdir():
        binary.write_bytes(binary.read_bytes()[:5000])
    assert "is damaged" in run(code, tmp_path).stderr
    manifest = json.loads((folder / "lossc.json").read_text())
    for change in ({"format": manifest["format"] + 1}, {"spec": manifest["spec"] | {"novel": 1}}):
        (folder / "lossc.json").write_text(json.dumps(manifest | change))
        assert "upgrade lossc" in run(code, tmp_path).stderr


def stored_package(name, folder, build, machine=None):
    """It holds its kernels as the source that was generated then. Never regenerate it."""
    from lossc.runtime import cache

    with zipfile.ZipFile(ROOT / "tests" / "data" / name) as stored:
        manifest = json.loads(stored.read("lossc.json"))
        for entry in manifest["entries"]:
            binaries = [build(stored.read(source).decode()) for source in entry["binaries"]]
            entry["binaries"] = [f"{cache.digest(binary)}.bin" for binary in binaries]
            entry["artifact"]["machine"] = machine or entry["artifact"]["machine"]
            for file, binary in zip(entry["binaries"], binaries, strict=True):
                (folder / file).write_bytes(binary)
    manifest["platform"] = this_platform()
    (folder / "lossc.json").write_text(json.dumps(manifest))
    return open_package(folder, lambda *_: None)


def test_a_stored_cuda_package_of_format_1_opens_and_runs(cuda, tmp_path):
    machine = best_machine(0)
    functions = stored_package(
        "format1-cuda.zip", tmp_path, lambda text: toolchain.compile_cuda(text, machine), machine
    )
    x, y = np.random.default_rng(0).standard_normal((5, 3001), "f"), np.arange(5)
    assert_close(
        cuda(functions["rows"].value_and_grad, x, y), losses.cross_entropy.value_and_grad(x, y)
    )
    assert_close(cuda(functions["running"].value_and_grad, x), losses.cumsum.value_and_grad(x))


def test_a_stored_package_of_format_1_opens_and_runs(tmp_path):
    command = toolchain.c_command("baseline")
    functions = stored_package(
        "format1.zip", tmp_path, lambda text: toolchain.compile_c(text, command)
    )
    value, gradient = functions["rows"].value_and_grad(
        [[0, 0], [1, 2]], [1, -1], scale=2, reduction="sum"
    )
    np.testing.assert_allclose([value, *gradient.ravel()], [2 * np.log(2), 1, -1, 0, 0], 1e-6)
    assert functions["head"].value_and_grad([[1, 2]], [[3, 4]])[1].tolist() == [[66, 88]]


def test_a_stored_pairing_of_format_1_opens_and_runs(tmp_path):
    command = toolchain.c_command("baseline")
    functions = stored_package(
        "format1-pairing.zip", tmp_path, lambda text: toolchain.compile_c(text, command)
    )
    z = np.random.default_rng(0).standard_normal((201, 113))
    gaps = z[:, None] - z
    wanted = abs(gaps).sum(2).mean(), 2 * np.sign(gaps).sum(1) / 201**2
    assert_close(functions["spread"].value_and_grad(z), wanted)


def test_compile_keeps_what_it_did_not_write(tmp_path, monkeypatch, capsys):
    folder = compiled(tmp_path, SMALL)
    (folder / "notes.txt").write_text("mine")
    compiled(tmp_path, SMALL.replace("** 2", "** 3"))
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert before[folder / "notes.txt"] == b"mine"
    arguments = ["compile", str(tmp_path / "mine.loss"), "-o", str(tmp_path)]
    with monkeypatch.context() as patch:
        patch.setenv("CC", "false")
        assert main(arguments) == 1
    assert {path: path.read_bytes() for path in before} == before
    assert run("import mine; print(mine.f([2]))", tmp_path).stdout == "8.0\n"
    (folder / "lossc.json").unlink()
    assert main(arguments) == 1
    assert "no package of lossc's" in capsys.readouterr().err


def test_a_cuda_package_has_kernels_for_long_rows_and_for_any(emulated, tmp_path):
    text = "loss f(x: float[N, C]):\n return sum(x[n, c] ** 2 for c)"
    folder = compiled(tmp_path, text, "--target", "cuda", "--arch", best_machine(0))
    f, request = open_package(folder, lambda *_: None)["f"], value_and_gradients("mean", (), ("x",))
    for shape, is_long in [((66, 1000), True), ((660, 100), False)]:
        x = emulated.send(np.ones(shape, "f"))
        call = f.prepare(emulation.LIBRARIES["emulation"], request, {"x": x}, {}, {})
        assert call.built.kernels[0].plan.kernels[0].has_long_lanes == is_long
        assert f.value_and_grad(x)[0] == shape[1]


def test_a_cuda_package(tmp_path, monkeypatch, capsys):
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    folder = compiled(
        tmp_path, "op f(x: float[N]):\n return x[n] ** 2", "--target", "cuda", "--arch", "sm_90"
    )
    assert "LC_KERNEL(kernel0" in (folder / "mine.cu").read_text()
    assert {path.read_bytes()[:4] for path in (folder / "kernels").iterdir()} == {b"\x7fELF"}
    monkeypatch.setenv("PATH", "")
    assert main(["compile", "mse_loss", "-o", str(tmp_path), "--target", "cuda"]) == 1
    assert "install the CUDA toolkit" in capsys.readouterr().err


@pytest.fixture(scope="module")
def c_sources(tmp_path_factory):
    from lossc.jit import load_spec
    from lossc.tools import packaging

    folder = tmp_path_factory.mktemp("poly")
    order = packaging.Order("c", [], ["float32", "float64"])
    packaging.write_package(load_spec(ROOT / "examples" / "poly.loss"), order, folder)
    return [
        "-O2",
        "-ffp-contract=off",
        f"-I{folder / 'poly'}",
        ROOT / "examples" / "main.c",
        folder / "poly" / "poly.c",
        "-lm",
    ]


@pytest.mark.parametrize(
    ("compiler", "runner"),
    [(["cc", "-Wall", "-Werror"], []), (["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"])],
    ids=["native", "aarch64"],
)
def test_a_plain_c_program_links_a_kernel(compiler, runner, c_sources, tmp_path):
    if not all(map(shutil.which, [compiler[0], *runner])):
        pytest.skip(f"needs {compiler[0]} and {runner}")
    subprocess.run([*compiler, *c_sources, "-o", tmp_path / "main"], check=True)
    printed = subprocess.check_output([*runner, tmp_path / "main"], text=True)
    poly = lossc.load(ROOT / "examples" / "poly.loss").poly
    value, gradient = poly.value_and_grad([[1.0, 2, 3], [0, 0, 0]], [2, 0])
    np.testing.assert_allclose(
        np.array(printed.split(), float), [value, gradient[0, 2], gradient[1, 1]], atol=2e-6
    )


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs an x86 compiler")
def test_the_avx512_path_compiles(c_sources, tmp_path):
    subprocess.run(
        [*toolchain.c_command("avx512"), *c_sources, "-o", tmp_path / "main"], check=True
    )
    assert (tmp_path / "main").stat().st_size


def test_the_wheel_works_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert {"lossc/py.typed", "lossc/specs/mse_loss.loss"} <= set(wheel.namelist())
    code = (
        f"import os; os.chdir({str(tmp_path)!r}); import lossc.cli; print('site' in lossc.__file__)\n"
        "lossc.cli.main(['compile', 'mse_loss', '-o', 'site', '--dtype', 'float64'])\n"
        "import importlib; importlib.invalidate_caches()\n"
        "import mse_loss; print(mse_loss.mse_loss([1.0], [4.0]))"
    )
    assert run(code, tmp_path / "site", CC="cc", PYTHONSAFEPATH="1").stdout.split()[::3] == [
        "True",
        "9.0",
    ]


def test_names_that_differ_in_case_get_c_functions_of_their_own(tmp_path):
    (tmp_path / "two.loss").write_text(SMALL + SMALL.replace("loss f", "loss F"))
    assert (
        main(["compile", str(tmp_path / "two.loss"), "-o", str(tmp_path), "--dtype", "float32"])
        == 0
    )
    header = (tmp_path / "two" / "two.h").read_text()
    assert [header.count(f"{name}(") for name in ("two_f_f32", "two_f_f32_2")] == [1, 1]


def test_exit_statuses_and_messages(tmp_path, capsys):
    def outcome(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    (tmp_path / "bad.loss").write_text("loss f(x: float[N]):\n    return x[n] ^ 2\n")
    (tmp_path / "wrong.loss").write_text(SMALL + 'example "off":\n    f([3])\n    value = 8\n')
    both = 'example "both":\n    f(1)\n    error = "x"\n    value = 8\n'
    (tmp_path / "both.loss").write_text(SMALL + both)
    for arguments, status, text in [
        (["check", "kl_div"], 0, "log_target: bool = false) -> float[*N]"),
        (["check", tmp_path / "bad.loss", "kl_div"], 1, "bad.loss:2:17: unexpected character"),
        (["check", "cross_entrpy"], 2, "did you mean 'cross_entropy'"),
        (["test", tmp_path], 1, 'wrong.loss:3: "off": value is 9., but the example states 8.'),
        (["test", "mse_loss"], 0, "2 passed, 0 failed"),
        (["explain", "soft_margin_loss"], 0, "-> softplus("),
        (["explain", "mse_loss", "--stage", "nothing"], 2, "invalid choice"),
        (["bench", "cross_entropy", "--shape", "N=8"], 2, "the size C is missing"),
        (
            ["bench", "cross_entropy", "--shape", "N=8", "--shape", "C=3", "--set", "axis=0"],
            0,
            "C=3",
        ),
        (["plot", "huber_loss", "--set", "delta=-inf", "--set", "target=0"], 2, "delta = -inf"),
        (["plot", "mse_loss", "--set", "target=abc"], 2, "target=abc"),
        (["plot", "mse_loss", "--range", "-1e-3", "1e-3", "-o", tmp_path / "a.png"], 0, "wrote"),
        (["bench", "mse_loss", "--shape", "N=8", "--peer", "math:sin"], 2, "--peer failed on ("),
        (["test", tmp_path / "both.loss"], 1, "states an error, and results"),
        (["list"], 0, "Squared error."),
        (["--version"], 0, lossc.__version__),
    ]:
        found = outcome(*arguments)
        assert (found[0], text in found[1]) == (status, True), found


def test_the_cache_command_clears_only_its_own_files(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LOSSC_CACHE_DIR", str(tmp_path))
    (tmp_path / "precious").touch()
    lossc.compile(SMALL).f([1])
    assert main(["cache", "clear"]) == 0
    assert "1 kernels" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["precious"]


def test_the_plotted_curves():
    from lossc.tools.plot import curves

    x, value, gradient = curves(lossc.losses.cross_entropy, "logits", (-3, 3), {}, {})
    np.testing.assert_allclose([value, gradient], [np.log1p(np.exp(-x)), -1 / (1 + np.exp(x))])


def test_a_package_does_not_pay_for_a_formula_that_is_switched_off():
    signature = losses.cross_entropy.signature
    assert [p.name for p in signature.options if p.is_switch] == ["softcap"]
    built = variants.for_a_package(signature, variants.Wish())
    assert (("softcap", 0),) in {variant.baked for variant in built}
