"""The parameter block: the one struct through which every kernel gets sizes, strides and arrays."""

from __future__ import annotations

from lossc.ir.nodes import SORTS, Const, Node, Symbol, is_group
from lossc.passes.formulas import to_formula
from lossc.runtime.plan import MAX_PIECES, FaultReport, KernelShape, Plan, Temporary, Word
from lossc.schedule import loops as ir
from lossc.schedule.overwrite import can_overwrite
from lossc.schedule.storage import identifier

# fmt: off
STORAGE_TYPES = {
    "float16": ("uint16_t", 2), "bfloat16": ("uint16_t", 2),
    "float32": ("float", 4), "float64": ("double", 8), "bool": ("uint8_t", 1),
    **{f"{u}int{bits}": (f"{u}int{bits}_t", bits // 8) for u in ("", "u") for bits in (8, 16, 32, 64)},
    "carry": ("lc_state", 24),
}
# fmt: on


def item_bytes(buffer: ir.Buffer) -> int:
    return STORAGE_TYPES[buffer.dtype][1]


class Block:
    """Hands out fields as the printer asks for them."""

    def __init__(self, schedule: ir.Schedule) -> None:
        self.schedule = schedule
        self.words: dict[object, tuple[str, Word]] = {}
        self.writers = {
            buffer: kernel
            for kernel in schedule.kernels
            for buffer in kernel.written("table", "partial", "carry", "row", "bins")
        }
        self.pointers = {buffer: buffer.name for buffer in self.writers} | {
            buffer: f"{identifier(buffer.name)}_a{i}" for i, buffer in enumerate(schedule.arguments)
        }
        for buffer in self.writers:  # templates ask for these after they have printed the fields
            self.cells(buffer)

    def _field(self, key: object, stem: str, word: Word) -> str:
        if key not in self.words:
            self.words[key] = f"{identifier(stem)}_w{len(self.words)}", word
        return f"p->{self.words[key][0]}"

    def extent(self, size: Node) -> str:
        if isinstance(size, Const):
            return f"INT64_C({max(int(size.value), 0)})"
        if size in self.schedule.sizes:
            return f"INT64_C({self.schedule.sizes[size]})"
        stem = size.name if isinstance(size, Symbol) else "extent"
        return self._field(("extent", size), stem, Word("extent", to_formula(size)))

    def scalar(self, node: Node) -> str:
        if isinstance(node, Symbol) and node.role != "option":
            return self.extent(node)
        word = Word("float" if node.kind == "float" else "int", to_formula(node))
        return self._field(node, node.name if isinstance(node, Symbol) else "rounded", word)

    def pieces(self, group: Node) -> str:
        assert isinstance(group, Symbol)
        return self._field(
            ("pieces", group), f"{group.name} pieces", Word("pieces", name=group.name)
        )

    def is_pieced(self, buffer: ir.Buffer, dim: int) -> bool:
        return buffer.role == "argument" and is_group(buffer.dims[dim])

    def strides(self, buffer: ir.Buffer, dim: int) -> str:
        word = Word("strides" if self.is_pieced(buffer, dim) else "stride", None, buffer.name, dim)
        return self._field((buffer, dim), f"{buffer.name} {word.kind}{dim}", word)

    def stride(self, buffer: ir.Buffer, dim: int) -> str:
        """In bytes. For a group, that of its innermost piece."""
        if buffer.role == "argument":
            return self.strides(buffer, dim) + "[0]" * self.is_pieced(buffer, dim)
        return " * ".join([*map(self.extent, buffer.dims[dim + 1 :]), str(item_bytes(buffer))])

    def offset(self, buffer: ir.Buffer, dim: int, position: str) -> str:
        if self.is_pieced(buffer, dim):
            pieces = self.pieces(buffer.dims[dim])
            return f"lc_offset(&{pieces}, {self.strides(buffer, dim)}, {position})"
        return f"{position} * {self.stride(buffer, dim)}"

    def cells(self, buffer: ir.Buffer) -> str:
        return " * ".join(map(self.extent, buffer.dims)) or "1"

    def row_length(self, cut: ir.Buffer) -> str:
        return " * ".join(map(self.extent, cut.cut_row))

    def declarations(self) -> list[str]:
        forms = {
            "float": "double {}",
            "pieces": "lc_pieces {}",
            "strides": f"int64_t {{}}[{MAX_PIECES}]",
        }
        return [
            forms.get(word.kind, "int64_t {}").format(name) for name, word in self.words.values()
        ]

    def plan(self, kernels: tuple[KernelShape, ...] = ()) -> Plan:
        schedule, temporaries = self.schedule, list(self.writers)
        order = schedule.kernels.index
        writers = [order(kernel) for kernel in schedule.kernels if kernel.written("argument")]
        first_write = min(writers, default=len(schedule.kernels))
        return Plan(
            tuple(word for _, word in self.words.values()),
            tuple(buffer.name for buffer in schedule.arguments),
            {buffer.name: buffer.dtype for buffer in schedule.results},
            tuple(
                FaultReport(
                    f.message, f.culprit, f.size and to_formula(f.size), temporaries.index(b)
                )
                for f, b in schedule.checks.items()
            ),
            all(order(self.writers[buffer]) < first_write for buffer in schedule.checks.values()),
            tuple(
                (result.name, source.name)
                for result in schedule.results
                for source in schedule.arguments
                if source not in schedule.results and can_overwrite(schedule, result, source)
            ),
            tuple(
                Temporary(
                    b.role,
                    tuple(map(to_formula, b.dims)),
                    item_bytes(b),
                    order(kernel),
                    b.shared,
                    b.is_scattered,
                    b.op in SORTS,
                    tuple(map(to_formula, b.cut_row)),
                    item_bytes(b.among) if b.among else 0,
                )
                for b, kernel in self.writers.items()
            ),
            kernels,
        )
