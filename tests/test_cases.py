"""Recorded figures: what PaddlePaddle 3.3.1 and TVM 0.27 return, and 120-digit answers."""

import json
from pathlib import Path

import numpy as np
import pytest

import lossc
from lossc.jit import load_spec
from lossc.runtime.sources import library_names
from lossc.tools.examples import ATOL, RTOL, examples

CASES = [
    case
    for name in ("numerics", "frameworks")
    for case in json.loads((Path(__file__).parent / "data" / f"{name}.json").read_text())
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
@pytest.mark.in_turns
@pytest.mark.optimised
def test_case(case, backend):
    f = lossc.compile(case["spec"]).f if "spec" in case else getattr(lossc.losses, case["loss"])
    inputs = {name: np.array(x["data"], x["dtype"]) for name, x in case["inputs"].items()}
    arguments = inputs | case["options"]
    if "error" in case:
        with pytest.raises(lossc.InputError, match=case["error"]):
            backend(f, **arguments)
        return
    wanted = case.get("grad", {})
    if wanted:
        value, gradients = backend(f.value_and_grad, **arguments, wrt=tuple(wanted))
    else:
        value, gradients = backend(f, **arguments), ()
    assert np.shape(value) == np.shape(case["value"])
    np.testing.assert_allclose(value, case["value"], case["rtol"], case["atol"])
    for gradient, figures in zip(gradients, wanted.values(), strict=True):
        assert gradient.shape == np.shape(figures)
        np.testing.assert_allclose(
            gradient, figures, case["rtol"], case.get("grad_atol", case["atol"])
        )


@pytest.mark.parametrize("name", library_names())
def test_library_examples_on_cuda(name, cuda):
    found = [example for example in examples(load_spec(name)) if example.error is None]
    assert found
    assert getattr(lossc.losses, name).signature.doc
    for example in found:
        results = cuda(lambda e=example, **a: e.results(e.loss, a), **example.typed("float64"))
        for key, wanted in example.expected.items():
            np.testing.assert_allclose(results[key], wanted, RTOL, ATOL)
