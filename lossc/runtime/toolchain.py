"""Runs the C compiler and nvcc."""

from __future__ import annotations

import importlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from lossc.errors import BuildError

# Contraction would turn s * x - max(s * x) into a large error; -ffast-math would delete isnan.
C_FLAGS = ["-O2", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
NVCC_FLAGS = ["--fmad=false", "-std=c++17", "-w"]
# From the widest down: the CPU features that an instruction set needs, and its flags.
INSTRUCTION_SETS = {
    "avx512": (
        ["AVX512F", "AVX512DQ", "AVX512VL", "AVX512BW"],
        ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"],
    ),
    "avx2": (["AVX2", "FMA3"], ["-mavx2", "-mfma"]),
    "baseline": ([], []),
}


def instruction_sets() -> list[str]:
    """Those that this CPU has and that `LOSSC_ISA` allows, widest first."""
    features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    names = list(INSTRUCTION_SETS)
    widest = os.environ.get("LOSSC_ISA") or names[0]
    if widest not in names:
        raise BuildError(f"LOSSC_ISA must be one of {', '.join(names)}, not {widest!r}")
    allowed = names[names.index(widest) :]
    return [name for name in allowed if all(map(features.get, INSTRUCTION_SETS[name][0]))]


def c_command(instruction_set: str) -> list[str]:
    compiler = shlex.split(os.environ.get("CC", "")) or [
        next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")
    ]
    return [*compiler, *C_FLAGS, *INSTRUCTION_SETS[instruction_set][1]]


def identity(command: list[str]) -> str:
    """Changes when the flags or the program do, and costs no process."""
    path = shutil.which(command[0])
    status = os.stat(path) if path else None
    return repr((command, status and (status.st_size, status.st_mtime_ns), os.uname().machine))


def _run(command: list[str], source: str, name: str) -> bytes:
    try:
        with tempfile.TemporaryDirectory(prefix="lossc-") as directory:
            Path(directory, name).write_text(source, encoding="utf-8")
            arguments = [name if word == "{source}" else word for word in command]
            arguments[0] = os.path.abspath(shutil.which(command[0]) or command[0])
            done = subprocess.run(
                [*arguments, "-o", "built"],
                cwd=directory,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                check=False,
            )
            if done.returncode == 0 and Path(directory, "built").is_file():
                return Path(directory, "built").read_bytes()
    except OSError as error:
        raise BuildError(f"cannot run the compiler '{command[0]}': {error}") from None
    output = (done.stderr + done.stdout).strip()[:2000] or "(it printed nothing)"
    raise BuildError(
        f"the compiler '{command[0]}' built no kernel (exit status {done.returncode}):\n{output}"
    )


def compile_c(source: str, command: list[str]) -> bytes:
    """A shared library."""
    if not shutil.which(command[0]):
        raise BuildError(
            f"this call needs a kernel that is not built yet, and there is no C compiler "
            f"'{command[0]}': install gcc or clang, or name one in CC"
        )
    shared = [*command, "-shared", "-fPIC", "{source}", "-lm"]
    try:
        return _run([*shared, "-fopenmp"], source, "kernel.c")
    except BuildError:  # Apple's clang has no OpenMP; the kernel then runs on one thread
        return _run(shared, source, "kernel.c")


def nvcc_command(architecture: str) -> list[str]:
    return ["nvcc", *NVCC_FLAGS, f"-arch={architecture}"]


def compile_cuda(source: str, architecture: str) -> bytes:
    """A cubin: through PyCUDA where that is installed, else from nvcc directly."""
    if not shutil.which("nvcc"):
        raise BuildError(
            "this needs a CUDA kernel that is not built yet, and the compiler nvcc is not on the "
            "PATH: install the CUDA toolkit, and lossc's extra [cuda]"
        )
    options = nvcc_command(architecture)[1:]
    try:
        compiler = importlib.import_module("pycuda.compiler")
        failure = importlib.import_module("pycuda.driver").CompileError
    except ImportError:
        return _run(["nvcc", "--cubin", *options, "{source}"], source, "kernel.cu")
    try:
        # Unlike `compile`, this needs no device. PyCUDA's own cache is not atomic, so it is off.
        return bytes(compiler.compile_plain(source, options, False, "nvcc", False))
    except failure as error:
        raise BuildError(f"the compiler 'nvcc' built no kernel:\n{error}") from None
