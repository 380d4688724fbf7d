"""Runs the manual's code blocks, its index of errors and the example programs."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import lightgbm
import numpy as np
import pytest
import xgboost

import lossc
from lossc import losses
from lossc.boosting import objective
from lossc.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(loss|python|sh)\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name
)
def test_code_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    names = {}
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif language == "loss":
            file = code.splitlines()[0].removeprefix("# ")
            Path(file).write_text(code)
            assert main(["test", file]) == 0
        for command in re.findall(r"^lossc (.*)", code, re.M) if language == "sh" else ():
            assert main(shlex.split(command, comments=True)) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\(([^)#]+)[^)]*\)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    ("code", "message"),
    re.findall(r"^\| `(.*?)` \| (.*?) \|", (ROOT / "docs" / "errors.md").read_text(), re.M),
)
def test_the_index_of_errors(code, message):
    if code.startswith("f"):
        with pytest.raises(lossc.InputError, match=re.escape(message)):
            eval(code, {"f": losses.cross_entropy, "x": np.ones((2, 3), "f"), "y": [0, 1]})
    else:
        with pytest.raises(lossc.SpecError, match=re.escape(message)):
            lossc.compile(
                "loss f(x: float[N, C], y: int[N], z: float[M]):\n " + code.replace(";", "\n")
            )


def test_the_library_page_is_generated_from_the_specs(request):
    parts = [
        "# Library\n\nEach is `lossc.losses.NAME`, and the file `specs/NAME.loss`, from which this page is generated."
    ]
    for name in losses.__all__:
        signature = getattr(losses, name).signature
        lines = [
            f"{'loss' if signature.is_loss else 'op'} {name}(",
            *(f"    {p}," for p in signature.parameters),
        ]
        lines += [f") -> {signature.show_result(signature.value)}"]
        lines += [f"output {n}: {signature.show_result(o)}" for n, o in signature.outputs.items()]
        doc = signature.doc.replace(" ** ", "^").replace(" * ", " \\* ")
        parts += [f"## {name}", doc, "```text\n" + "\n".join(lines) + "\n```"]
    page, text = ROOT / "docs" / "library.md", "\n\n".join(parts) + "\n"
    if request.config.getoption("--accept"):
        page.write_text(text)
    assert page.read_text() == text, "run pytest --accept"


@pytest.mark.parametrize("name", ["train_torch", "train_jax", "boost_tweedie"])
def test_an_example_follows_the_native_loss(name, capsys):
    runpy.run_path(f"{ROOT}/examples/{name}.py")
    start, end, gap = map(float, re.findall(r"\d\.[\de+-]+", capsys.readouterr().out))
    assert end < 0.97 * start
    assert gap < 1e-5


def test_the_demo_learns(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    run = subprocess.run

    def in_this_process(command, **options):  # where C is built unoptimised
        return main(command[3:]) if command[1:3] == ["-m", "lossc"] else run(command, **options)

    monkeypatch.setattr(subprocess, "run", in_this_process)
    assert runpy.run_path(f"{ROOT}/examples/digits.py")["accuracy"] > 0.95


def test_objectives_with_sample_weights_in_every_interface():
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(300, 3)), random.uniform(0.5, 2, 300)
    y, own = (
        (x[:, 0] + random.normal(size=300) > 0).astype(float),
        objective(losses.binary_cross_entropy_with_logits),
    )

    def native_lightgbm(kind):
        settings = {"objective": kind, "verbose": -1, "boost_from_average": False}
        return lightgbm.train(settings, lightgbm.Dataset(x, y, weight=weights), 5).predict(
            x, raw_score=True
        )

    def scikit_lightgbm(kind):
        model = lightgbm.LGBMClassifier(
            n_estimators=5, objective=kind, verbose=-1, boost_from_average=False
        )
        return model.fit(x, y, weights).booster_.predict(x, raw_score=True)

    def scikit_xgboost(kind):
        model = xgboost.XGBRegressor(
            n_estimators=5, objective=kind, base_score=0.0 if kind is own else 0.5
        )
        return model.fit(x, y, sample_weight=weights).predict(x, output_margin=True)

    for train, built_in in [
        (native_lightgbm, "binary"),
        (scikit_lightgbm, "binary"),
        (scikit_xgboost, "binary:logistic"),
    ]:
        np.testing.assert_allclose(train(own), train(built_in), atol=1e-5)
    labels = x.argmax(1)
    data = xgboost.DMatrix(x, labels)
    model = xgboost.train({"num_class": 3}, data, 5, obj=objective(losses.cross_entropy))
    assert (model.predict(data, output_margin=True).argmax(1) == labels).mean() > 0.95


@pytest.mark.parametrize("term", ["softplus(s[j] - s[i])", "softplus(-(s[i] - s[j]))"])
def test_sample_weights_follow_the_scores_rows(term):
    f = lossc.compile(f"loss f(s: float[N], y: float[N]):\n    return {term} where y[i] > y[j]").f
    np.testing.assert_allclose(objective(f)([1.0, 0], [0.0, 0], [1, 10]), [[-0.5, 5], [0.25, 2.5]])


def test_an_objective_takes_one_column_of_scores():
    f = lossc.compile("loss f(s: float[N, Q], y: float[N]):\n    return (s[n, q] - y[n]) ** 2").f
    assert objective(f)(np.ones(2), np.zeros((2, 1)))[0].tolist() == [[-2], [-2]]


def test_a_sample_weight_of_zero_removes_its_row():
    found = objective(losses.mse_loss)([1.0, np.nan], [0.0, 0], [1, 0])
    assert np.array(found).tolist() == [[-2, 0], [2, 0]]
