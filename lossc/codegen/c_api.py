"""The `.h` and `.c` pair of a compiled package: plain C functions over contiguous arrays."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lossc.codegen import c
from lossc.codegen.block import STORAGE_TYPES, Block
from lossc.codegen.printer import ARITHMETIC, COMPARISONS, literal
from lossc.codegen.templates import render
from lossc.ir.build import const
from lossc.runtime import variant as names
from lossc.runtime.formula import Formula, names_in
from lossc.runtime.signature import Dim, Signature
from lossc.runtime.variant import Variant
from lossc.schedule.loops import Schedule
from lossc.schedule.storage import identifier

_SUFFIXES = {"float32": "f32", "float64": "f64", "float16": "f16", "bfloat16": "bf16"}
# Formulas are evaluated in double, which holds every size exactly.
# fmt: off
_FORMS = {
    **{op: f"({{}} {symbol} {{}})" for op, symbol in (ARITHMETIC | COMPARISONS).items()},
    "mul": "({} * {})", "neg": "(-{})", "and": "({} && {})", "or": "({} || {})", "not": "(!{})",
    "floordiv": "floor({} / {})", "mod": "({0} - {1} * floor({0} / {1}))",
    "select": "({} ? {} : {})", "float": "{}", "int": "trunc({})", "pow": "pow({}, {})",
    "abs": "fabs({})", "min": "fmin({}, {})", "max": "fmax({}, {})",
}
# fmt: on


@dataclass(frozen=True)
class Function:
    """One C function, and the general variants that it chooses from."""

    signature: Signature
    dtype: str
    schedules: Mapping[Variant, Schedule]


def generate(stem: str, functions: Sequence[Function]) -> tuple[str, str]:
    """The header and the source."""
    described = [_Wrapper(stem, number, function) for number, function in enumerate(functions)]
    taken: set[str] = set()
    for wrapper in described:  # names that differ only in case or in accents have one spelling
        while wrapper.name in taken:
            wrapper.name += "_2"
        taken.add(wrapper.name)
    parts = []
    for real in dict.fromkeys(wrapper.real for wrapper in described):
        own = [wrapper for wrapper in described if wrapper.real == real]
        text = c.header_text([s for wrapper in own for s in wrapper.function.schedules.values()])
        text += "".join(render("package/function.c.j2", wrapper=wrapper) for wrapper in own)
        # Both arithmetic types share one file, so each has its own copy of the helpers.
        parts.append(re.sub(r"\b(lc|LC)_", rf"\g<1>{real[-2:]}_", text))
    header = render(
        "package/header.h.j2", guard=f"LOSSC_{identifier(stem).upper()}_H", wrappers=described
    )
    return header, f'#include "{stem}.h"\n\n' + "\n".join(parts)


class _Wrapper:
    def __init__(self, stem: str, number: int, function: Function) -> None:
        self.function, signature = function, function.signature
        self.signature, widest = (
            signature,
            max(function.schedules, key=lambda v: len(v.request.results)),
        )
        self.real, self.dtypes = widest.real, dict(widest.dtypes)
        words = dict.fromkeys(
            [identifier(stem), identifier(signature.name), _SUFFIXES[function.dtype]]
        )
        self.name = "_".join(words)
        dims = [dim for p in signature.tensors for dim in p.dims or ()]
        sizes = [
            n for dim in dims for n in sorted(names_in(dim.size)) if n not in signature.by_name
        ]
        self.sizes = list(dict.fromkeys(sizes))
        # The trailing underscore keeps every name clear of C's keywords and macros.
        self.names: dict[str, str] = {}
        for name in [*signature.by_name, *self.sizes]:
            own = f"{identifier(name)}_"
            self.names[name] = f"{own}{len(self.names)}_" if own in self.names.values() else own
        results = {b.name: b for schedule in function.schedules.values() for b in schedule.results}
        self.gradient = next((name for name in results if name != names.VALUE), None)
        self.types = {name: STORAGE_TYPES[dtype][0] for name, dtype in self.dtypes.items()}
        self.types |= {name: STORAGE_TYPES[buffer.dtype][0] for name, buffer in results.items()}
        self.branches = [
            self._branch(variant, schedule, f"f{number}v{i}_")
            for i, (variant, schedule) in enumerate(function.schedules.items())
        ]

    def parameters(self) -> list[str]:
        signature, name = self.signature, self.names
        found = [f"const {self.types[p.name]} *{name[p.name]}" for p in signature.tensors]
        found += [f"int64_t {name[size]}" for size in self.sizes]
        found += [
            f"{'double' if p.kind == 'float' else 'int64_t'} {name[p.name]}"
            for p in signature.options
        ]
        found += ["enum lossc_reduction reduction"] * signature.is_loss
        found += [f"{self.types[names.VALUE]} *value"]
        return found + ([f"{self.types[self.gradient]} *grad"] if self.gradient else [])

    def formula(self, formula: Formula) -> str:
        if isinstance(formula, list):
            form = _FORMS.get(formula[0], f"{formula[0]}({{}})")
            return form.format(*map(self.formula, formula[1:]))
        return f"(double){self.names[formula] if isinstance(formula, str) else literal(const(formula))}"

    def extent(self, size: Formula) -> str:
        is_size = isinstance(size, str) and size in self.sizes
        return self.names[size] if is_size else f"(int64_t)fmax({self.formula(size)}, 0)"

    def default(self, name: str) -> str:
        value = literal(const(self.signature.by_name[name].default or 0))
        kind, dtype = "float" if "float" in self.dtypes[name] else "int", self.dtypes[name]
        return f"lc_to_{dtype}({value})" if kind == "float" and dtype.endswith("16") else value

    def _dims(self, name: str) -> tuple[Dim, ...]:
        name = names.subject(name)
        return (
            self.signature.value.dims
            if name == names.VALUE
            else self.signature.by_name[name].dims or ()
        )

    def _branch(self, variant: Variant, schedule: Schedule, prefix: str) -> dict[str, Any]:
        block = Block(schedule)
        text = c.program_text(block, f"{prefix}run", prefix)
        batch = self.extent(dims[0].size) if (dims := self.signature.value.dims) else "1"
        scalars = {
            names.DIVISOR: f"reduction == LOSSC_BATCHMEAN ? {batch} : 1",
            names.IS_MEAN: "reduction == LOSSC_MEAN",
        }
        fields = {}
        for field, word in block.words.values():
            if word.kind == "pieces":
                fields[field] = f"{{1, {{{self.names[word.name]}}}}}"
            elif word.kind == "extent":
                fields[field] = self.extent(word.formula)
            elif isinstance(word.formula, list):
                fields[field] = f"(int64_t){self.formula(word.formula)}"
            elif word.kind in ("int", "float"):
                fields[field] = (scalars | self.names)[word.formula]
            elif not word.name.startswith("$seed"):
                inner = [self.extent(dim.size) for dim in self._dims(word.name)[word.dim + 1 :]]
                stride = " * ".join([*inner, f"(int64_t)sizeof({self.types[word.name]})"])
                if word.name in self.names:
                    stride = f"{self.names[word.name]} ? {stride} : 0"
                fields[field] = f"{{{stride}}}" if word.kind == "strides" else stride
        tests = [f"{'' if value else '!'}{self.names[name]}" for name, value in variant.baked]
        if self.signature.is_loss:
            tests.append(
                f"reduction {'==' if variant.request.reduction == 'none' else '!='} LOSSC_NONE"
            )
        if self.gradient:
            tests.append("grad" if variant.request.pullbacks else "!grad")
        arrays = [self._array(buffer.name) for buffer in schedule.arguments]
        return {
            "prefix": prefix,
            "text": text,
            "test": " && ".join(tests) or "1",
            "fields": fields,
            "arrays": arrays,
            "faults": len(schedule.checks),
        }

    def _array(self, name: str) -> str:
        if name.startswith("$"):
            return "value" if name == names.VALUE else "grad" if name == self.gradient else "&one"
        own = self.names[name]
        return (
            own
            if self.signature.by_name[name].default is None
            else f"{own} ? {own} : &{own}default"
        )
