"""Prints maps and wide rows as CUDA, with 16-byte accesses and the row kept on the chip."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from lossc.codegen.block import Block, item_bytes
from lossc.codegen.cuda_threads import (
    NOTHING_GIVEN,
    Given,
    in_lanes,
    lanes_loops,
    pack_of,
    storage,
)
from lossc.codegen.cuda_vectors import Move, VectorPrinter, is_streamed, streams_of
from lossc.ir.nodes import is_group
from lossc.runtime.plan import KernelShape
from lossc.schedule import loops as ir

_VECTOR_BYTES = 16
# A vector with more statements or bytes than these is worth twice the registers, in half the threads.
_MOST_LIGHT_WORK, _MOST_HELD_BYTES = 200, 80
_BATCH_BYTES, _LARGEST_BATCH = 128, 4
_HEAD, _TAIL, _TAIL_AT, _PACKED = 4, 12, "own", True


def _only_finds_extremes(loop: ir.Loop) -> bool:
    return not any(
        isinstance(s, ir.Write | ir.Retry) or (isinstance(s, ir.Fold) and s.op == "sum")
        for s in loop.body
    )


class StreamPrinter(VectorPrinter):
    """A loop takes the aligned vectors of its range, its *span*, and then the elements around them."""

    @classmethod
    def suits(cls, kernel: ir.Kernel, block: Block) -> bool:
        inside = in_lanes(kernel)
        return bool(streams_of(inside)) and all(
            is_streamed(s) for s in inside if isinstance(s, ir.Write | ir.Loop | ir.ScanStep)
        )

    def __init__(self, kernel: ir.Kernel, block: Block) -> None:
        super().__init__(kernel, block)
        buffers = [move.access.buffer for move in streams_of(in_lanes(kernel))]
        narrowest = min((item_bytes(b) for b in buffers if b.kind == "float"), default=4)
        loops = lanes_loops(kernel)
        moved = max(sum(item_bytes(m.access.buffer) for m in streams_of(s.body)) for s in loops)
        self.vector = _VECTOR_BYTES // narrowest
        if self.vector > 4 and moved * self.vector > _MOST_HELD_BYTES:
            self.vector = 4
        branches = [s for s in ir.walk(kernel.body) if isinstance(s, ir.Branch)]
        bodies = [s.body for s in ir.walk(kernel.body) if isinstance(s, ir.Loop | ir.Branch)]
        bodies += [branch.otherwise for branch in branches]
        self.staged_bytes = max(
            sum(item_bytes(access.buffer) for access in self._reread(body)) for body in bodies
        )
        self.stages: dict[ir.Access, str] = {}  # of the row that is on the chip
        self.refilling: ir.Loop | None = None  # its last pass
        work = max(len(loop.body) for loop in loops) * self.vector
        if (
            self.staged_bytes and work > _MOST_LIGHT_WORK
        ) or moved * self.vector > _MOST_HELD_BYTES:
            self.largest_team = 512

    def shape(self) -> KernelShape:
        return replace(super().shape(), staged_bytes=self.staged_bytes)

    def _passes(self, body: list[ir.Statement]) -> list[ir.Loop]:
        loops = [s for s in body if isinstance(s, ir.Loop) and s.counter.is_lanes]
        return [s for s in loops if s.counter is loops[0].counter and s.counter.chunk is None]

    def _reread(self, body: list[ir.Statement]) -> list[ir.Access]:
        """The arrays of which several passes read the same row."""
        moves = [move for loop in self._passes(body) for move in streams_of(loop.body)]
        reads = Counter(move.access for move in moves if isinstance(move, ir.Read))
        return [
            access
            for access, count in reads.items()
            if count > 1 and any(place.counter in self.kernel.outer for place in access.places)
            if item_bytes(access.buffer) * self.vector >= _VECTOR_BYTES
        ]

    def serial(self, loop: ir.Loop, low: str, high: str) -> None:
        is_rows = self.staged_bytes and loop.counter in self.kernel.outer[-1:]
        if is_rows:
            self.line("int64_t held_row = -1; // whose first `held` vectors are on their way")
            self.line("int held = 0;")
        super().serial(loop, low, high)
        if is_rows:
            self.line("lc_await_stage();")

    def statements(self, body: list[ir.Statement]) -> None:
        reread = self._reread(body)
        if not reread:
            super().statements(body)
            return
        passes = self._passes(body)
        last = next(s for s in reversed(body) if isinstance(s, ir.Loop))
        is_staged = any(move.access in reread for move in streams_of(last.body))
        self.refilling = last if last in passes and is_staged else None
        start = next(i for i, s in enumerate(body) if isinstance(s, ir.Loop))
        self._stage(passes, reread)
        super().statements(body[:start])  # their loads wait for memory at the same time
        self.line("lc_await_stage();")
        self.line("lc_team_barrier();")
        if _HEAD:
            self._prefetch_next_row(passes[0].counter)
        super().statements(body[start:])
        self.stages, self.refilling = {}, None

    def _stage(self, passes: list[ir.Loop], accesses: list[ir.Access]) -> None:
        """Starts to copy the row to shared memory, as far as it fits."""
        counter, capacity = passes[0].counter, f"p->{self.kernel.name}_staged"
        self.row_moves = [move for loop in passes for move in streams_of(loop.body)]
        self._row_span("span", counter, {})
        self.line(f"const int staged = lc_imin(span.count, {capacity} / {self.vector});")
        with self.braces(f"if (held_row != {self.kernel.outer[-1].name})"):
            self.line("held = 0;")
            self.line("lc_await_stage();")
            self.line("lc_team_barrier(); // others may still read the last row")
        start = f"threadIdx.y * {self.staged_bytes}"
        for number, access in enumerate(accesses):
            self.stages[access] = f"stage{number}"
            self.line(f"char *const stage{number} = lc_shared() + ({start}) * {capacity};")
            self.line(f"{self._stream(access, counter)}.copy_to(stage{number}, held, staged);")
            if _TAIL_AT == "own":
                end = f"lc_imin(span.count, staged + staged * {_TAIL} / 8)"
                self.line(f"{self._stream(access, counter)}.prefetch(staged, {end});")
            start += f" + {item_bytes(access.buffer)}"

    def _prefetch_next_row(self, counter: ir.Counter) -> None:
        """Memory would otherwise be idle until the last pass."""
        row = self.kernel.outer[-1]
        given = {row: f"({row.name} + 1)"}
        with self.braces(f"if ({row.name} + 1 < {row.name}_high)"):
            self._row_span("coming_span", counter, given)
            for access in self.stages:
                stream = self._stream(access, counter, "coming_span", given)
                self.line(
                    f"{stream}.prefetch(0, lc_imin(coming_span.count, staged * {_HEAD} / 8));"
                )

    def _row_span(self, name: str, counter: ir.Counter, given: Given) -> None:
        is_even = f"{self.block.pieces(counter.size)}.count == 1" if is_group(counter.size) else "1"
        self._span(self.row_moves, counter, ("0", self.size(counter), is_even), name, given)

    def _start_refill(self, counter: ir.Counter) -> None:
        """In the last pass, the next row takes each vector's place as soon as that is free."""
        row = self.kernel.outer[-1]
        self.line(f"held_row = {row.name} + 1;")
        self.line(f"const int64_t coming = lc_imin(held_row, {row.name}_high - 1);")
        self._row_span("coming_span", counter, {row: "coming"})
        for access, stage in self.stages.items():
            stream = self._stream(access, counter, "coming_span", {row: "coming"})
            self.line(f"const auto {stage}_coming = {stream};")
        are_packed = " && ".join(f"{stage}_coming.is_packed" for stage in self.stages.values())
        self.line(
            f"held = coming == held_row && {are_packed} ? lc_imin(staged, coming_span.count) : 0;"
        )
        self.line("if (!held) held_row = -1;")
        for stage in self.stages.values() if _TAIL_AT == "last" else ():
            self.line(
                f"{stage}_coming.prefetch(held, lc_imin(coming_span.count, held + held * {_TAIL} / 8));"
            )
        self.line("lc_team_barrier(); // others may still be in the pass before")

    def _span(
        self,
        moves: list[Move],
        counter: ir.Counter,
        extent: tuple[str, str, str],
        name: str = "span",
        given: Given = NOTHING_GIVEN,
    ) -> None:
        """It is aligned with a result if there is one, since stray stores cost more than loads."""

        def merit(move: Move) -> tuple[bool, bool, int]:
            is_wide = item_bytes(move.access.buffer) * self.vector >= _VECTOR_BYTES
            return is_wide, isinstance(move, ir.Write), len(move.access.places)

        lead = max(moves, key=merit).access
        start = self.at(lead, {counter: extent[0], **given})
        span = f"lc_span_of{pack_of(lead.buffer, self.vector)}({start}, {', '.join(extent)})"
        self.line(f"const lc_span {name} = {span};")

    def _stream(
        self,
        access: ir.Access,
        counter: ir.Counter,
        span: str = "span",
        given: Given = NOTHING_GIVEN,
    ) -> str:
        start = self.at(access, {counter: f"{span}.first", **given})
        return f"lc_stream{pack_of(access.buffer, self.vector)}({start}, {self.stride(access, counter)})"

    def lanes(self, loop: ir.Loop, low: str, high: str) -> None:
        counter, moves = loop.counter, streams_of(loop.body)
        if not moves:
            with self.braces(f"for (int64_t i = {low} + threadIdx.x; i < {high}; i += blockDim.x)"):
                self._element(loop, "i")
        elif any(move.access in self.stages for move in moves):
            with self.braces(""):
                if loop is self.refilling:
                    self._start_refill(counter)
                self._run(loop, low, high)
        elif is_group(counter.size):
            pieces = self.block.pieces(counter.size)
            with self.braces(f"for (int64_t start = {low}, stop; start < {high}; start = stop)"):
                self.line(f"stop = lc_run_end({pieces}, start, {high});")
                self._span(moves, counter, ("start", "stop", f"lc_has_long_runs({pieces})"))
                self._run(loop, "start", "stop")
        else:
            with self.braces(""):
                self._span(moves, counter, (low, high, "1"))
                self._run(loop, low, high)

    def _run(self, loop: ir.Loop, low: str, high: str) -> None:
        self._vectors(loop)
        skipped = f"(int64_t)span.count * {self.vector}"
        head = f"for (int64_t i = {low} + threadIdx.x; i < {high} - {skipped}; i += blockDim.x)"
        self.line("#pragma unroll 1")
        with self.braces(head):
            self._element(loop, f"i < span.first ? i : i + {skipped}")

    def _element(self, loop: ir.Loop, position: str) -> None:
        self.line(f"const int64_t {loop.counter.name} = {position};")
        self.line("const bool live = true;")
        self.body(loop)

    def _vectors(self, loop: ir.Loop) -> None:
        """The loop is compiled twice: for streams that are all packed, and for any."""
        moves = streams_of(loop.body)
        for move in moves:
            stream = self._stream(move.access, loop.counter)
            self.line(f"const auto {self.stem(move)}_stream = {stream};")
        with self.braces("const auto steps = [&](const bool all_packed) LC_LAMBDA", ";"):
            (
                self._batches
                if _only_finds_extremes(loop) and _LARGEST_BATCH and loop is not self.refilling
                else self._steps
            )(loop, moves)
        are_packed = [
            f"({self.stem(move)}_stream.is_packed || staged == span.count)"
            if isinstance(move, ir.Read) and move.access in self.stages
            else f"{self.stem(move)}_stream.is_packed"
            for move in moves
        ]
        with self.provided("(int)threadIdx.x < span.count"):
            self.line(f"if ({' && '.join(are_packed)}) steps(true);")
            self.line("else steps(false);")

    def _reads(self, moves: list[Move], vector: str) -> dict[str, str]:
        reads = {}
        for move in moves:
            if isinstance(move, ir.Read):
                stem, stage = self.stem(move), self.stages.get(move.access)
                staging = f", {stage}, staged" if stage else ""
                reads[stem] = f"{stem}_stream.read({vector}, all_packed{staging})"
        return reads

    def _batches(self, loop: ir.Loop, moves: list[Move]) -> None:
        """Several loads at once. The last vector may count twice, which spares them a branch."""
        moved = sum(item_bytes(move.access.buffer) for move in moves) * self.vector
        count = min(max(_BATCH_BYTES // moved, 1), _LARGEST_BATCH)
        head = f"int batch = threadIdx.x; batch < span.count; batch += {count} * blockDim.x"
        self.line("LC_STEPS")
        with self.braces(f"for ({head})"):
            self.line("#pragma unroll")
            with self.braces(f"for (int step = 0; step < {count}; ++step)"):
                self.line("const int wanted = batch + step * blockDim.x, last = span.count - 1;")
                self.line("const unsigned vector = wanted < last ? wanted : last;")
                for stem, read in self._reads(moves, "vector").items():
                    self.line(f"auto {stem}_pack = {read};")
                self.line(f"const int64_t first = span.first + vector * {self.vector};")
                self.vector_body(loop)

    def vector_body(self, loop: ir.Loop) -> None:
        """The peak of 16-bit numbers is found in pairs, before they are widened."""
        reads = {move.var: move for move in streams_of(loop.body) if isinstance(move, ir.Read)}
        rest = []
        for s in loop.body:
            read = reads.get(s.value) if isinstance(s, ir.Fold) and s.op == "peak" else None
            if (
                _PACKED
                and isinstance(s, ir.Fold)
                and read
                and read.access.buffer.dtype.endswith("float16")
            ):
                peak = f"lc_peak_{storage(read.access.buffer)}({self.stem(read)}_pack)"
                self.line(f"{s.var.name}_all = lc_peak_of()({s.var.name}_all, {peak});")
            else:
                rest.append(s)
        super().vector_body(replace(loop, body=rest))

    def _steps(self, loop: ir.Loop, moves: list[Move]) -> None:
        """Each step asks for the next one's data before it computes."""
        # Backwards on odd passes: the end of the last one is still in the cache.
        way, start = ("-", "span.count - 1 - threadIdx.x") if loop.reverse else ("+", "threadIdx.x")
        reads, is_refilling = self._reads(moves, "next"), loop is self.refilling
        self.line(f"unsigned next = {start};")
        for stem, read in reads.items():
            self.line(f"auto {stem}_next = {read};")
        self.line("LC_STEPS")
        with self.braces("for (bool has_more = true; has_more;)"):
            self.line("const unsigned vector = next;")
            self.line(f"next = vector {way} blockDim.x;")
            self.line("has_more = next < (unsigned)span.count;")
            for stem, read in reads.items():
                self.line(f"auto {stem}_pack = {stem}_next;")
                self.line(f"if (has_more) {stem}_next = {read};")
            self.line(f"const int64_t first = span.first + vector * {self.vector};")
            self.vector_body(loop)
            for move in moves:
                if isinstance(move, ir.Write):
                    store = f"write(vector, all_packed, {self.packed(move)})"
                    self.line(f"{self.stem(move)}_stream.{store};")
            for stage in self.stages.values() if is_refilling else ():
                self.line(f"if (vector < (unsigned)held) {stage}_coming.copy_one({stage}, vector);")
