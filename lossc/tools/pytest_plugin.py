"""Makes pytest collect the examples of `.loss` files: `pytest -p lossc.tools.pytest_plugin`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from lossc.errors import LosscError
from lossc.jit import load_spec
from lossc.tools.examples import Example, ExampleError, examples


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    return SpecFile.from_parent(parent, path=file_path) if file_path.suffix == ".loss" else None


class SpecFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            found = examples(load_spec(self.path))
        except LosscError as error:
            raise self.CollectError(str(error)) from None
        for example in found:
            yield ExampleItem.from_parent(self, name=example.title, example=example)


class ExampleItem(pytest.Item):
    def __init__(self, *, example: Example, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.example = example

    def runtest(self) -> None:
        self.example.run()

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        is_expected = isinstance(excinfo.value, ExampleError)
        return str(excinfo.value) if is_expected else super().repr_failure(excinfo)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.example.at.line - 1, self.name
