"""The language's constructs, shape inference, imports, and spec files as people save them."""

import inspect
import pydoc
import random
import re

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import lossc
from lossc import compiler, losses
from lossc.metrics import Auc
from lossc.runtime.sources import library_names, library_path
from lossc.tools import explain, variants

X = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("return x[n, c] + x[n, 0] ** 2 * -2 ** 2 / 4", X - X[:, :1] ** 2),
        ("t[c, n] = x[n, c]\n return t[c, n] + x[n, c]", 2 * X.T),
        ("d[n, t in range(C - 1)] = x[n, t + 1] - x[n, t]\n return d[n, t]", np.ones((2, 2))),
        ("d[t in range(C - 5)] = x[0, t]\n return d[t]", np.zeros(0)),
        ("return 1 < x[n, c] <= 4 and not c == 2 or false", [[0, 0, 0], [1, 1, 0]]),
        ("return (int(x[n, c]) - 3) // 2 * 10 + (c - 1) % -2", [[-21, -10, -11], [-1, 0, 9]]),
        ("return x[n, c] - max(x[n, c] for c)", X - X[:, 2:]),
        ("return x[n, c + 1] + x[n, c] if c + 1 < C else -1", [[1, 3, -1], [7, 9, -1]]),
        ("return x[n, c] where c + 1 < C and x[n, c + 1] > 1", [[0, 1, 0], [3, 4, 0]]),
        ("unused[n] = x[n, 99]\n return sum(x[n, c] for n, c) / (N * C)", 2.5),
        ("output[n] = x[n, 0]\n loss = 2\n value[n] = output[n] * loss\n return value[n]", [0, 6]),
        (
            "h[b in range(3)] = sum(x[n, c] for n, c if int(x[n, c]) % 2 == b)\n return h[b]",
            [6, 9, 0],
        ),
    ],
)
@pytest.mark.in_turns
def test_constructs(body, wanted, backend):
    found = backend(lossc.compile(f"op f(x: float[N, C]):\n {body}").f, X)
    assert np.shape(found) == np.shape(wanted)
    np.testing.assert_array_equal(found, wanted)


def test_a_group_index_is_its_row_major_position_whatever_the_strides(backend):
    f = lossc.compile("op f(x: float[*N]):\n return x[n] + 100 * n + x[N - 1]").f
    np.testing.assert_array_equal(backend(f, X.T), X.T + 100 * np.arange(6).reshape(3, 2) + 5)


def test_sizes_from_arithmetic_and_options():
    f = lossc.compile("op f(h: int[bins + 1], x: float[2 * K], bins: int):\n return h[bins] + K").f
    assert f([1, 2, 7], np.zeros(8), 2) == 11
    with pytest.raises(lossc.InputError, match=r"bins \+ 1 = 3, but it must be 4"):
        f([1, 2, 7], np.zeros(8), 3)


def test_infer_compares_what_is_known_and_refines_the_rest():
    f = losses.cross_entropy
    assert f.infer(logits=(None, 7, 10), target=(4, None), reduction="none") == (4, 7)
    assert f.infer((4, -1, 2), (-1, 2), (9,), axis=1, outputs="softmax") == (
        (),
        {"softmax": (4, 9, 2)},
    )
    assert f.infer((4, None), (4,), (1,), outputs="softmax")[1] == {"softmax": (4, None)}
    assert f.infer((5,), (), reduction="none") == ()
    with pytest.raises(lossc.InputError, match=r"target.*\(3, None\).*logits.*\(4, 7, 10\)"):
        f.infer((4, 7, 10), (3, None))


def test_help_shows_the_spec():
    assert list(inspect.signature(losses.kl_div).parameters)[:3] == [
        "log_prob",
        "target",
        "log_target",
    ]
    assert "Softmax cross-entropy against class indices" in pydoc.render_doc(losses.cross_entropy)


def test_a_changing_option_does_not_compile_again():
    f = lossc.load("cross_entropy").cross_entropy
    values = [f(X, [0, 1], label_smoothing=step / 50, ignore_index=-step) for step in range(1, 20)]
    assert len(set(values)) == 19
    assert len(f.provider._built) == 1


def test_composition(tmp_path, backend):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "half.loss").write_text("def half(x, by=2):\n    return x / by\n")
    (tmp_path / "mixed.loss").write_text("""
        from "parts/half.loss" import half as part
        from cross_entropy import cross_entropy
        from dice_loss import dice_loss
        loss mixed(x: float[B, C, *S], y: int[B, *S], smoothing: float = 0.2):
            pixels = cross_entropy(x, y, label_smoothing=smoothing, axis=1)
            lse[b, s] = pixels.lse[b, s]
            output lse
            return part(pixels) + dice_loss(x, y)
    """)
    x, y = np.sin(np.arange(48.0)).reshape(2, 3, 2, 4), np.arange(16).reshape(2, 2, 4) % 3
    f = lossc.load(tmp_path / "mixed.loss").mixed
    found = backend(f.value_and_grad, x, y, outputs="lse")
    a = losses.cross_entropy.value_and_grad(x, y, label_smoothing=0.2, axis=1, outputs="lse")
    b = losses.dice_loss.value_and_grad(x, y)
    for i in range(2):
        np.testing.assert_allclose(found[i], a[i] / 2 + b[i])
    np.testing.assert_allclose(found[2]["lse"], a[2]["lse"])
    with pytest.raises(lossc.InputError, match="label_smoothing must be"):
        f(x, y, 2)
    (tmp_path / "parts" / "half.loss").write_text("def half(x):\n    return 0\n")
    assert lossc.load(tmp_path / "mixed.loss").mixed(x, y) == pytest.approx(b[0])


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("    ", "\t").encode(),
        lambda text: text.partition("example")[0].rstrip().encode(),
        lambda text: ("\n# Größe 損失\n" + text.replace(":\n", ":  # é\n  \n")).encode(),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_kernel(save, tmp_path):
    def source(path):
        f = lossc.load(path).cross_entropy
        return explain.explain(
            f.provider.spec, f.signature, variants.variant(f.signature, variants.Wish()), "c"
        )

    (tmp_path / "saved.loss").write_bytes(save(library_path("cross_entropy").read_text()))
    assert source(tmp_path / "saved.loss") == source("cross_entropy")


def test_a_file_in_another_encoding_is_named_as_such(tmp_path):
    (tmp_path / "wide.loss").write_text("# é\n", "utf-16")
    with pytest.raises(lossc.SpecError, match="not UTF-8"):
        lossc.load(tmp_path / "wide.loss")


@pytest.mark.parametrize(
    ("parameters", "body", "hint"),
    [
        ("x: float[N], g=2", "return x[n]", "needs a type"),
        ("x: float[N] = None", "return x[n]", "default is a number"),
        ("x: float[...]", "return x[n]", "a group"),
        ("x: float[N, C]", "return x[n][c]", "one pair of brackets"),
        ("x: float[N, C]", "return exp(x[n])[c]", "define the tensor first"),
        ("x: float[N]", "return sum(x[n] for n != 0)", "a filter follows"),
        ("x: float[N]", "return clamp(x[n], min=0)", r"max\(x, low\)"),
        ("x: float[N]", "return log2(x[n])", r"log\(x\) / log\(2\)"),
        ("x: float[N]", "return softmax(x[n] for n)", "logsumexp"),
        ("x: float[N]", "return e ** x[n]", r"exp\(x\)"),
        ("x: float[N], k: int = 2 ** 10", "return x[n]", r"int\("),
        ("x: float[N]", "return sum(x[n] for n if n > 0 if n < 3)", "one filter"),
        ("x: float[N]", "assert N > 0", "require"),
        ("x: float[N]", "if N > 0:", "a if condition else b"),
        ("x: float[N]", "g[n] = x[n] + 0.9 * g[n + 1]\n    return g[n]", "a recurrence"),
        ("x: float[N]", "return x[n + 1] where n < N - 1", "define it first"),
        ("x: float[N]", "return sum(k * x[0] for k in (1, 2))", "as a tensor"),
        ("x: float[N]", "return x[n] where n not in (1, 2)", "membership"),
        ("x: float[N]", "return any(x[n] > 0 for n)", "> 0"),
    ],
)
def test_habits_from_python(parameters, body, hint):
    with pytest.raises(lossc.SpecError, match=f"hint: .*{hint}"):
        lossc.compile(f"loss f({parameters}):\n    {body}\n")


@pytest.mark.parametrize(("read", "hint"), [("x[-1]", "write C - 1"), ("x[y] * 0", "zero factor")])
def test_habits_that_only_a_call_shows(read, hint):
    with pytest.raises(lossc.InputError, match=hint):
        lossc.compile(f"loss f(x: float[C], y: int[]):\n    return {read}\n").f([1.0, 2.0], -100)


def test_a_negative_zero_as_an_option_does_not_depend_on_earlier_calls():
    for zeros in ([0.0, -0.0], [-0.0, 0.0]):
        f = lossc.compile("op f(x: float[], a: float):\n    return x / a").f
        assert [f(1.0, zero) for zero in zeros] == [np.inf, np.inf]


def test_an_empty_spec_is_an_error():
    with pytest.raises(lossc.SpecError, match="defines nothing"):
        lossc.compile("# to do\n")


def test_one_run_reports_several_errors_with_their_places():
    with pytest.raises(lossc.SpecError) as caught:
        lossc.compile(
            "loss f(x: float[N]):\n  a[n] = sqr(x[n])\n  b[n] = a[n]\n  return x[n, n]", "mine.loss"
        )
    assert [(d.line, d.column) for d in caught.value.diagnostics] == [(2, 10), (4, 10)]
    assert str(caught.value).startswith(
        "mine.loss:2:10: unknown function 'sqr'\n      a[n] = sqr(x[n])\n             ^\nhint: did you mean 'sqrt'?"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 1_000_001, "longer than"),
        ("op f(x: float[]):\n return " + "(" * 5000 + "x" + ")" * 5000, "nest more than"),
        ("op f(x: float[]):\n return " + "x + " * 5000 + "x", "operations deep"),
        ("op f(x: float[" + "1, " * 17 + "]):\n return 1", "16 dimensions"),
        (
            "def f0(x):\n return sin(x)\n"
            + "".join(f"def f{i + 1}(x):\n return f{i}(f{i}(x))\n" for i in range(30)),
            "operations",
        ),
    ],
    ids=["size", "brackets", "depth", "rank", "inlining"],
)
def test_limits(text, message):
    with pytest.raises(lossc.SpecError, match=message):
        lossc.compile(text)


def test_import_cycles_and_depth(tmp_path):
    for i in range(20):
        (tmp_path / f"{i}.loss").write_text(f'from "{(i + 1) % 20}.loss" import f\n')
    with pytest.raises(lossc.SpecError, match="more than 16 deep"):
        lossc.load(tmp_path / "0.loss")
    (tmp_path / "2.loss").write_text('from "0.loss" import f\n')
    with pytest.raises(lossc.SpecError, match="cycle"):
        lossc.load(tmp_path / "0.loss")


def test_a_long_chain_of_shared_definitions_gives_code_of_linear_size():
    def lines(count):
        steps = "".join(
            f" a{i + 1}[n] = tanh(a{i}[n]) * a{i}[n] + relu(a{i}[n])\n" for i in range(count)
        )
        f = lossc.compile(f"loss f(a0: float[N]):\n{steps} return a{count}[n]").f
        usual = variants.variant(f.signature, variants.Wish())
        return explain.explain(f.provider.spec, f.signature, usual, "loops").count("\n")

    assert lines(350) < 10.5 * lines(35)


def test_any_text_gives_a_program_or_a_spec_error():
    generator = random.Random(0)
    texts = [library_path(name).read_text().partition("\nexample")[0] for name in library_names()]
    scraps = [
        *"()[]:,=*-.'\"\n\t#\\\0é²",
        " for ",
        " if ",
        " in ",
        " per ",
        "**",
        "range(",
        "1e999",
        "n",
        "C",
        "0",
        "x",
    ]
    valid = 0
    for _ in range(700):
        words = re.findall(r"\w+|\s+|.", generator.choice(texts))
        for _ in range(generator.randint(1, 2)):
            place = generator.randrange(len(words))
            alike = [word for word in words if word.isalnum() == words[place].isalnum()]
            new = generator.choice(generator.choice([alike, alike, scraps, [""]]))
            words[place : place + generator.choice([0, 1, 1, 1, 3])] = [new]
        try:
            spec = compiler.check("".join(words), "fuzz.loss")
        except lossc.SpecError as error:
            assert all(d.hint and d.line >= 1 for d in error.diagnostics)
            continue
        valid += 1
        for signature in spec.signatures[-1:] if valid % 4 == 0 else ():
            assert compiler.generate(spec, signature, variants.variant(signature, variants.Wish()))[
                0
            ]
    assert valid > 50


def test_cumsum_along_one_long_row_and_down_columns(backend):
    x = np.random.default_rng(0).integers(
        -(2**50), 2**50, 2**19 + 5 if backend.array_type == () else 700
    )
    np.testing.assert_array_equal(
        backend(losses.cumsum, x, reverse=True, exclusive=True), x[::-1].cumsum()[::-1] - x
    )
    backend.agrees(losses.cumsum, np.sin(x[:660]).reshape(11, 60).astype("f"), axis=0)


def test_auc_agrees_with_scikit_learn(backend):
    random = np.random.default_rng(0)
    label = random.integers(-1, 3, 900)
    score = np.clip(random.normal(0.4 + 0.2 * (label > 0), 0.2), 0, 1)
    known = (label > 0)[label >= 0], np.floor(score * 50)[label >= 0]
    assert backend(losses.auc, score, label, 50) == pytest.approx(roc_auc_score(*known), 1e-12)
    assert backend(losses.pr_auc, score, label, 50) == pytest.approx(
        average_precision_score(*known), 1e-12
    )


@pytest.mark.parametrize(("curve", "whole"), [("ROC", "auc"), ("PR", "pr_auc")])
def test_streaming_auc(curve, whole):
    random = np.random.default_rng(0)
    scores, labels = random.random((5, 40)), random.integers(2, size=(5, 40))
    for window, first in ((None, 0), (3, 2)):
        metric, other = Auc(200, curve, window), Auc(200, curve, window)
        for i in range(5):
            (metric if i < 4 else other).update(scores[i], labels[i])
        with pytest.raises(lossc.InputError, match="score"):
            metric.update([0.5, 2], [1, 0])
        metric.merge(other)
        wanted = getattr(losses, whole)(scores[first:].ravel(), labels[first:].ravel(), 200)
        assert metric.compute() == pytest.approx(wanted, 1e-12)
        metric.reset()
        assert np.isnan(metric.compute())
    with pytest.raises(lossc.InputError, match="num_thresholds"):
        Auc(10).merge(Auc(20))


def test_a_short_polynomial_keeps_its_filter_and_its_slope_at_zero():
    f = lossc.compile("""
        op f(x: float[N], skip: int = 2):
            return mean(x[n] ** i * (i + 1) for i in range(4) if i != skip)
    """).f
    value, slope = f.value_and_grad([0.0, -2.0])
    np.testing.assert_allclose(3 * value, [1, 1 - 4 - 32])
    np.testing.assert_allclose(3 * slope, [2, 2 + 48])


def test_a_returned_call_takes_a_further_condition_and_weight(backend):
    spec = """
        from cross_entropy import cross_entropy

        loss f(x: float[N, C], y: int[N], keep: bool[N], w: float[C]):
            return cross_entropy(x, y, w) {}
    """
    x, y, w = np.sin(np.arange(12.0)).reshape(4, 3), np.array([0, -100, 2, 7]), X[1]
    keep = np.array([True, True, True, False])
    kept = np.where(keep, y, -100)
    found = backend(lossc.compile(spec.format("where keep[n]")).f.value_and_grad, x, y, keep, w)
    for pair in zip(found, losses.cross_entropy.value_and_grad(x, kept, w), strict=True):
        np.testing.assert_allclose(*pair)
    plain = lossc.compile(spec.format("per 1 where keep[n]")).f
    total = losses.cross_entropy(x, kept, w, reduction="sum")
    assert backend(plain, x, y, keep, w) == pytest.approx(total / 2)
    flagged = lossc.compile(spec.format("where N > 1")).f
    assert backend(flagged, x, kept, keep, w, reduction="sum") == pytest.approx(total)
    with pytest.raises(lossc.SpecError, match=r"has elements \[N\], but .* over \[C\]"):
        lossc.compile(spec.format("where w[c] > 0"))


def test_a_name_may_have_a_hat():
    assert lossc.compile("op f(x\u0302: float[]):\n    return 2 * x\u0302").f(3.0) == 6
