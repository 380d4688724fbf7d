"""Sizes that are worked out from options and from other sizes."""

import subprocess
import sys

import numpy as np
import pytest

import lossc

TEXT = """
op lagged(x: float[T], share: float):
    k = int(share * T)
    step[m in range(T - k)] = (x[m + k] - x[m]) / k
    return step[m]

op chosen(x: float[T], share: float):
    k = 3 if share * T >= 29 else 2
    return sum(x[m] for m in range(k)) / k
"""
SPEC = lossc.compile(
    TEXT
    + """
op frames(x: float[T], hop: int):
    first[m in range(T // hop)] = x[m * hop]
    return first[m]

op thinned(x: float[T], hop: int):
    return sum(x[m * hop] for m in range(T // hop))

op guarded(x: float[T], hop: int):
    return sum(x[m * hop] for m in range(T // hop)) if hop > 0 else -1

op head(x: float[T], share: float):
    return sum(x[m] for m in range(int(share * T)))

op square(x: float[T], k: int):
    return sum(x[0] * m for m in range(k * k))

op trace(x: float[M * M]):
    return sum(x[m * M + m] for m in M)
"""
)


@pytest.mark.parametrize("share", [0.29, 0.53])
def test_a_rounded_size_is_the_same_as_a_number(share, backend):
    x = np.arange(100, dtype=np.float32)
    np.testing.assert_array_equal(backend(SPEC.lagged, x, share), np.ones(100 - int(share * 100)))
    assert backend(SPEC.chosen, 0 * x + 1, share) == 1


def test_so_it_is_in_plain_c(tmp_path):
    (tmp_path / "lag.loss").write_text(TEXT)
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "lag/lag.h"
        int main(void) {
          float x[100], steps[100];
          for (int i = 0; i < 100; ++i) x[i] = i;
          if (lag_lagged_f32(x, 100, 0.29, steps, NULL)) return 1;
          printf("%g", steps[71]);
        }
    """)
    for command in (
        f"{sys.executable} -m lossc compile lag.loss -o . --dtype float32",
        "cc main.c lag/lag.c -lm -pthread -o main",
    ):
        subprocess.run(command.split(), cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "main"]) == b"1"


@pytest.mark.parametrize(
    ("name", "option", "message"),
    [
        ("frames", 0, "division by zero"),
        ("thinned", 0, "division by zero"),
        ("head", np.nan, "met NaN"),
        ("head", np.inf, "beyond 64 bits"),
        ("square", 2**32, "beyond 64 bits"),
    ],
)
def test_a_size_that_cannot_be_worked_out_is_an_error(name, option, message):
    with pytest.raises(lossc.InputError, match=message):
        getattr(SPEC, name)(np.ones(10), option)


def test_unless_its_branch_is_not_taken():
    assert [SPEC.guarded(np.ones(10), hop) for hop in (0, 3)] == [-1, 3]


def test_a_side_follows_from_its_square():
    assert SPEC.trace(np.arange(9.0)) == 12
    with pytest.raises(lossc.InputError, match="M = 10"):
        SPEC.trace(np.arange(10.0))
