"""What the runtime knows of a spec: enough to bind a call without the compiler."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lossc.runtime.formula import Formula

REDUCTIONS = ("none", "sum", "mean", "batchmean")
CALL_ARGUMENTS = ("reduction", "outputs", "wrt", "cotangent", "out", "memory_budget", "shard")
MAX_RANK = 16


def resource_directory(name: str) -> Path:
    """`specs` or `templates`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


@dataclass(frozen=True)
class Dim:
    text: str
    size: Formula
    is_group: bool

    def __str__(self) -> str:
        return f"*{self.text}" if self.is_group else self.text


def show_dims(dims: tuple[Dim, ...]) -> str:
    return f"[{', '.join(map(str, dims))}]"


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: str  # float, int, bool, number or axis
    dims: tuple[Dim, ...] | None  # None for an option; an axis has the dimension that it places
    default: float | None
    baked: tuple[float, ...] = ()  # an option's values that get kernels of their own

    @property
    def is_tensor(self) -> bool:
        return self.dims is not None and self.kind != "axis"

    @property
    def annotation(self) -> str:
        return self.kind + ("" if self.dims is None else show_dims(self.dims))

    def __str__(self) -> str:
        default = "" if self.default is None else f" = {str(self.default).lower()}"
        return f"{self.name}: {self.annotation}{default}"


@dataclass(frozen=True)
class Output:
    dims: tuple[Dim, ...]
    kind: str  # float, int or bool, when every `number` input holds integers
    float_with: tuple[str, ...]  # the `number` inputs that make it a float by being floats


@dataclass(frozen=True)
class Requirement:
    condition: Formula
    message: str


@dataclass(frozen=True)
class Signature:
    name: str
    is_loss: bool
    doc: str
    parameters: tuple[Parameter, ...]
    value: Output
    outputs: dict[str, Output]
    requirements: tuple[Requirement, ...]
    ordered_groups: tuple[str, ...]  # those whose row-major order matters to the result
    folded_dims: tuple[str, ...]  # those that a row of the computation runs along

    @cached_property
    def by_name(self) -> dict[str, Parameter]:
        return {parameter.name: parameter for parameter in self.parameters}

    @cached_property
    def tensors(self) -> tuple[Parameter, ...]:
        return tuple(parameter for parameter in self.parameters if parameter.is_tensor)

    @cached_property
    def options(self) -> tuple[Parameter, ...]:
        return tuple(parameter for parameter in self.parameters if parameter.dims is None)

    @cached_property
    def option_defaults(self) -> dict[str, float | None]:
        """For the options and the axis."""
        return {p.name: p.default for p in self.parameters if not p.is_tensor}

    @cached_property
    def axis(self) -> Parameter | None:
        return next((parameter for parameter in self.parameters if parameter.kind == "axis"), None)

    def __str__(self) -> str:
        keyword = "loss" if self.is_loss else "op"
        parameters = ", ".join(map(str, self.parameters))
        return f"{keyword} {self.name}({parameters}) -> {self.show_result(self.value)}"

    @staticmethod
    def show_result(output: Output) -> str:
        return ("number" if output.float_with else output.kind) + show_dims(output.dims)


@dataclass(frozen=True)
class Spec:
    """A spec file with all that it imports, so that it compiles the same anywhere."""

    file: str
    text: str
    imports: dict[str, str]  # by library name, or by path from the spec's own directory
    signatures: tuple[Signature, ...]
