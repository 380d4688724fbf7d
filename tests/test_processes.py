"""Threads, forks, races, a damaged cache and a missing compiler."""

import multiprocessing
import os
import pickle
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import lossc

CALL = "import lossc; print(lossc.losses.mse_loss([1.0, 3], [0.0, 0]))"


def python(code, environment, **more):
    return subprocess.run(
        [sys.executable, "-c", code],
        env=environment | more,
        capture_output=True,
        text=True,
        timeout=240,
    )


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.optimised
def test_many_threads_compile_and_call_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("LOSSC_CACHE_DIR", str(tmp_path))
    f = lossc.compile("loss f(x: float[N]):\n return x[n] ** 2").f

    def work(number):
        x = np.full(100_000 + number, number, "f4" if number % 2 else "f8")
        return all(f.value_and_grad(x)[0] == pytest.approx(number**2) for _ in range(30))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(12)))


def test_a_fork_after_use(fresh_environment):
    code = """if True:
        import os, signal, numpy as np, lossc
        x = np.ones(10**6)
        lossc.losses.mse_loss(x, x)
        if not os.fork():
            signal.alarm(100)
            lossc.set_num_threads(4)
            os._exit(int(lossc.losses.mse_loss(x, 3 * x) + lossc.losses.l1_loss(x, 2 * x)))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(code, fresh_environment, OMP_NUM_THREADS="2").stdout == "5\n"


def test_a_loss_pickles_for_a_spawned_worker():
    f = lossc.compile("loss f(x: float[N]):\n return x[n] ** 2").f
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(f, ([1.0, 3],)) == 5
    with pytest.raises(lossc.SpecError) as caught:
        lossc.compile("loss")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_racing_processes_and_then_truncated_files(fresh_environment):
    with ThreadPoolExecutor(3) as pool:
        assert [r.stdout for r in pool.map(python, [CALL] * 3, [fresh_environment] * 3)] == [
            "5.0\n"
        ] * 3
    cache = Path(fresh_environment["LOSSC_CACHE_DIR"])
    assert all(path.stat().st_mode & 0o077 == 0 for path in (cache, *cache.rglob("*")))
    for pattern in ("*.bin", "*.json"):
        for path in cache.rglob(pattern):
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        assert python(CALL, fresh_environment).stdout == "5.0\n"


def test_a_warm_cache_needs_no_compiler_stage_and_no_framework(fresh_environment):
    loaded = (
        "; import sys; print({'lark', 'jinja2', 'torch', 'jax', 'lossc.ir'} & set(sys.modules))"
    )
    assert [python(CALL + loaded, fresh_environment).stdout for _ in range(2)][1] == "5.0\nset()\n"


def test_a_killed_a_failing_and_a_missing_compiler(fresh_environment, tmp_path):
    compiler = tmp_path / "cc"
    killing = script(compiler, "echo half > built; kill -9 $PPID")
    assert python(CALL, fresh_environment, CC=killing, TMPDIR=str(tmp_path)).returncode == -9
    failing = python(CALL, fresh_environment, CC=script(compiler, "echo out of cheese >&2; exit 3"))
    assert "BuildError" in failing.stderr
    assert "out of cheese" in failing.stderr
    assert "no C compiler" in python(CALL, fresh_environment, CC="no-such-compiler").stderr
    assert python(CALL, fresh_environment, CC=script(compiler, 'exec cc "$@"')).stdout == "5.0\n"


def test_a_cache_that_cannot_be_used(fresh_environment, tmp_path):
    (tmp_path / "file").touch()
    shared = tmp_path / "shared" / f"user-{os.getuid()}"
    shared.mkdir(parents=True)
    shared.chmod(0o777)
    for folder in (tmp_path / "file" / "below", shared.parent):
        done = python(CALL, fresh_environment, LOSSC_CACHE_DIR=str(folder))
        assert (done.stdout, "cannot use the cache" in done.stderr) == ("5.0\n", True)
    assert not any(shared.iterdir())


def test_a_full_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOSSC_CACHE_DIR", str(tmp_path))
    write = Path.write_bytes

    def write_half(path, content):
        if tmp_path not in path.parents:
            return write(path, content)
        write(path, content[:10])
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space left"):
        patch.setattr(Path, "write_bytes", write_half)
        assert lossc.load("l1_loss").l1_loss([1.0], [4.0]) == 3
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_many_calls_do_not_grow_memory(fresh_environment):
    code = """if True:
        import os, numpy as np, lossc
        x, y, f = np.ones((8, 5)), np.arange(8) % 5, lossc.losses.cross_entropy.value_and_grad
        for i in range(110_000):
            if i == 10_000:
                before = int(open("/proc/self/statm").read().split()[1])
            f(x, y, label_smoothing=0.5 + (i % 25 == 0) * i * 1e-7)
        print(int(open("/proc/self/statm").read().split()[1]) - before)
    """
    if not Path("/proc/self/statm").exists():
        pytest.skip("needs Linux")
    assert int(python(code, fresh_environment).stdout) * resource.getpagesize() < 2**20


RAGGED = """if True:
    import numpy as np, lossc
    from lossc import losses
    from lossc.tools.reference import Reference
    random = np.random.default_rng(0)
    lossc.set_num_threads(3)
    joints = lossc.compile("loss f(x: float[N, J, D]):\\n return sum(sqrt(sum(x[n, j, d] ** 2 for d)) for j)").f
    for rows, width in [(0, 3), (1, 1), (3, 33), (37, 5), (256, 3), (2, 129), (70, 1031)]:
        x, y = random.standard_normal((rows, width), "f"), random.integers(width, size=rows)
        for f, args, options in [
            (losses.cross_entropy, (x[::-1], y.astype("i2"), np.abs(x[:1].sum(0))), {"label_smoothing": 0.1}),
            (losses.listmle_loss, (x.astype("f8"),), {}),
            (joints, (np.stack([x, x + 1], 2),), {}),
            (losses.binary_cross_entropy_with_logits, (x.astype("f2"), x > 0), {}),
            (losses.auc, (1 / (1 + np.exp(x.ravel().astype("f8"))), x.ravel()[::-1] > 0), {}),
        ]:
            for ours, theirs in zip(*(g.value_and_grad(*args, **options) for g in (f, Reference.of(f)))):
                np.testing.assert_allclose(ours, theirs, 1e-3, 1e-6)
    print("clean")
"""


def test_ragged_sizes_under_the_sanitizers(fresh_environment):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("gcc has no AddressSanitizer")
    checked = script(
        Path(fresh_environment["LOSSC_CACHE_DIR"]).with_name("cc"),
        'LD_PRELOAD= exec gcc "$@" -O0 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all',
    )
    done = python(
        RAGGED, fresh_environment, CC=checked, LD_PRELOAD=runtime, ASAN_OPTIONS="detect_leaks=0"
    )
    assert done.stdout == "clean\n", done.stderr[-3000:]


@pytest.mark.parametrize("compiler", ["clang", "cc"])
def test_other_compilers_and_the_baseline_instructions(compiler, fresh_environment):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    done = python(
        RAGGED, fresh_environment, CC=compiler, LOSSC_ISA="baseline" if compiler == "cc" else ""
    )
    assert done.stdout == "clean\n", done.stderr[-3000:]
