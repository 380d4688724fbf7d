"""Prints reads and writes of tiles as C."""

from __future__ import annotations

from lossc.codegen.block import Block, item_bytes
from lossc.codegen.c_tiles import LANE_TYPES, SPLAT, VECTOR_TYPES, TilePrinter, put_tile
from lossc.codegen.printer import neutral
from lossc.ir.nodes import is_group
from lossc.schedule import loops as ir


class AccessPrinter(TilePrinter):
    def __init__(self, kernel: ir.Kernel, block: Block) -> None:
        super().__init__(kernel, block)
        self.runs: dict[ir.Access, str] = {}  # where the present block lies in each array
        self.large: dict[ir.Access, str] = {}  # results, and whether they outgrow the cache

    def find_large_results(self) -> None:
        for write in ir.walk(self.kernel.body):
            if not isinstance(write, ir.Write) or write.access in self.large:
                continue
            buffer = write.access.buffer
            lanes = [p.counter.size for p in write.access.places if p.counter and p.is_lanes]
            if lanes and (buffer.role, buffer.dtype) == ("argument", self.block.schedule.real):
                run = self.block.extent(lanes[0])
                if is_group(lanes[0]):
                    run = f"lc_run_length(&{self.block.pieces(lanes[0])}, {run})"
                flag = self.large[write.access] = f"is_large{len(self.large)}"
                self.line(
                    f"const int {flag} = lc_outgrows_cache({self.block.cells(buffer)}, {run});"
                )

    def origin(self, buffer: ir.Buffer, dim: int, counter: ir.Counter) -> str:
        return f"{self.block.pointers[buffer]}_origin{dim}_{counter.name}"

    def subscript(self, place: ir.Place, lane: str) -> str:
        counter, offset = place.counter.name if place.counter else "", place.offset
        if place.is_lanes and lane != "0":
            counter = f"({counter} + {lane})"
        value = "" if offset is None else offset.name + f"_lanes[{lane}]" * offset.is_varying
        return self.position(place, counter, value)

    def start(self, access: ir.Access, lane: str = "0") -> str:
        """The address of one lane's element."""
        buffer = access.buffer
        if buffer.role == "row":
            size = (
                item_bytes(buffer) if access.is_varying else f"LC_TILE * {row_cell_bytes(buffer)}"
            )
            return f"{buffer.name} + {self.subscript(access.places[0], lane)} * {size}"
        if buffer.role == "bins" and self.kernel.is_across_rows:
            cell = f"{self.subscript(access.places[0], lane)} * LC_TILE + {lane}"
            return f"{buffer.name} + ({cell}) * {item_bytes(buffer)}"
        if run := self.runs.get(access):
            lanes = next(place for place in access.places if place.is_lanes)
            first = f"{self.subscript(lanes, '0')}_first"
            return f"{run}.start + ({self.subscript(lanes, lane)} - {first}) * {run}.stride"
        return self.address(access, lambda dim, place: self._offset(access, dim, place, lane))

    def _offset(self, access: ir.Access, dim: int, place: ir.Place, lane: str) -> str:
        buffer, position = access.buffer, self.subscript(place, lane)
        if place.counter and self.block.is_pieced(buffer, dim):
            origin = self.origin(buffer, dim, place.counter)
            return f"({origin} + {position} * {self.block.stride(buffer, dim)})"
        return self.block.offset(buffer, dim, position)

    def lane_stride(self, access: ir.Access) -> str:
        if access in self.runs:
            return f"{self.runs[access]}.stride"
        dims = [dim for dim, place in enumerate(access.places) if place.is_lanes]
        return " + ".join(self.block.stride(access.buffer, dim) for dim in dims) or "0"

    def _stream(self, access: ir.Access) -> str:
        """The address, the stride and the number of the lanes' elements."""
        return f"{self.start(access)}, {self.lane_stride(access)}, live"

    def _is_inside(self, access: ir.Access, lane: str) -> str:
        return " && ".join(self.in_range(access, lambda place: self.subscript(place, lane)))

    def reach(self, access: ir.Access) -> str:
        """For a run that may be out of range, where it starts and how many elements there are."""
        dim, lanes = next((i, place) for i, place in enumerate(access.places) if place.is_lanes)
        others = tuple(ir.Place(None) if place is lanes else place for place in access.places)
        is_inside = self._is_inside(ir.Access(access.buffer, others), "0") or "1"
        size = self.block.extent(access.buffer.dims[dim])
        return f"{self.subscript(lanes, '0')}, {is_inside} ? {size} : 0"

    def bounded_run(self, access: ir.Access) -> str:
        return f"{self.reach(access)}, {self.start(access)}, {self.lane_stride(access)}"

    def _spill(self, access: ir.Access, *more: ir.Var) -> None:
        """Copies tiles to plain arrays, for a loop over single lanes."""
        needed = [*(place.offset for place in access.places), *more]
        for var in dict.fromkeys(var for var in needed if var and var.is_varying):
            self.line(f"{LANE_TYPES[var.kind]} {var.name}_lanes[LC_TILE];")
            self.line(
                f"LC_ALL(lc_put_{VECTOR_TYPES[var.kind][3:]}({var.name}_lanes, u, {var.name}[u]));"
            )

    def read(self, var: ir.Var, access: ir.Access) -> None:
        storage, get = f"{var.kind}_{access.buffer.dtype}", f"lc_get_{VECTOR_TYPES[var.kind][3:]}"
        is_inside = "" if access.is_gather else self._is_inside(access, "0")
        if access.buffer.role == "row" and not access.is_varying:
            cell = f"{get}({self.start(access)}, {'u' if var.is_varying else 0})"
            self.assign(var, f"lc_vlane({cell}, 0)" if self.type_of(var) == "int64_t" else cell)
            return
        if not access.is_varying:
            scalar = f"lc_get_{storage}({self.start(access)})"
            scalar = f"{is_inside} ? {scalar} : 0" if is_inside else scalar
            self.assign(var, scalar if var.kind == "int" else f"{SPLAT[var.kind]}({scalar})")
            return
        spare, tile = f"{var.name}_spare", f"{var.name}_tile"
        whole = (
            ""
            if access.is_gather
            else f"lc_source_{storage}({self._stream(access)}, {spare}, LC_TILE)"
        )
        self.line(f"{LANE_TYPES[var.kind]} {spare}[LC_TILE] LC_ALIGNED;")
        self.line(f"const void *{tile} = {whole if whole and not is_inside else spare};")
        if is_inside:
            self.line(
                f"if ({is_inside} && {self._is_inside(access, '(LC_TILE - 1)')}) {tile} = {whole};"
            )
        if is_inside and access.is_a_run:
            operands = f"{self.bounded_run(access)}, lc_imin(live, LC_TILE), {spare}, LC_TILE"
            self.line(f"else {tile} = lc_source_within_{storage}({operands});")
        elif is_inside or access.is_gather:
            with self.braces("else" if is_inside else ""):
                self.read_each_lane(access, spare)
        self.tiles[var] = f"{get}({tile}, u)"

    def read_each_lane(self, access: ir.Access, into: str) -> None:
        self._spill(access)
        element = self.element(access)
        if access.buffer.kind == "float" and (is_one_cell := self._is_one_cell(access)):
            with self.braces(f"if ({is_one_cell})"):
                self.line("const int l = 0;")
                self.line(f"const lc_vec cell = lc_splat({element});")
                self.line(put_tile("float", into, "cell"))
            self.line("else")
        if access.buffer.kind == "float" and (are_inside := self._are_inside(access)):
            self.line(f"if ({are_inside}) LC_GATHER({into}, {element}) else")
        is_read = " && ".join(filter(None, ["l < live", self._is_inside(access, "l")]))
        self.line(
            f"LC_BY_FOURS for (int l = 0; l < LC_TILE; ++l) {into}[l] = {is_read} ? {element} : 0;"
        )

    def _are_inside(self, access: ir.Access) -> str:
        """For a gather or a scatter, the condition on which no lane needs a test of its own."""
        if not access.is_gather or any(p.counter and p.offset for p in access.places):
            return ""
        tests = ["live >= LC_TILE"]
        for place, dim in zip(access.places, access.buffer.dims, strict=True):
            size = self.block.extent(dim)
            if place.offset and place.offset.is_varying:
                tests += [
                    f"lc_are_below({place.offset.name}, {size}, LC_COPIES)"
                ] * place.is_checked
            elif place.is_checked:
                tests.append(f"lc_is_below({self.subscript(place, '0')}, {size})")
        return " && ".join(tests)

    def _is_one_cell(self, access: ir.Access) -> str:
        """The condition on which all lanes meet in one cell, as most do if the keys are sorted."""
        if not self._are_inside(access) or any(place.is_lanes for place in access.places):
            return ""
        keys = (place.offset for place in access.places if place.is_varying and place.offset)
        tests = [f"lc_are_alike({key.name}, LC_COPIES)" for key in keys]
        return " && ".join(filter(None, ["live >= LC_TILE", *tests, self._is_inside(access, "0")]))

    def element(self, access: ir.Access) -> str:
        """What the lane `l` reads alone."""
        kind, dtype = access.buffer.kind, access.buffer.dtype
        return f"{'-' * (kind == 'bool')}lc_get_{kind}_{dtype}({self.start(access, 'l')})"

    def write(self, access: ir.Access, value: ir.Var) -> None:
        buffer, vector = access.buffer, self.vector(value)
        storage, put = f"{buffer.kind}_{buffer.dtype}", f"lc_put_{VECTOR_TYPES[value.kind][3:]}"
        is_in_lanes = any(loop.counter.is_lanes for loop in self.loops)
        # A row that a label picks is there for all lanes, or for none.
        is_plain = (
            not any(p.is_checked and p.is_lanes for p in access.places) and not access.is_gather
        )
        guard = f"if ({inside}) " if is_plain and (inside := self._is_inside(access, "0")) else ""
        if buffer.role == "row" and not access.is_varying:
            self.each(
                value.is_varying,
                f"{put}({self.start(access)}, {'u' if value.is_varying else 0}, {vector})",
            )
        elif not (buffer.is_folded or access.is_direct or (is_plain and access.is_a_run)):
            self._write_each_lane(f"lc_put_{storage}", access, value)
        elif not buffer.is_folded and access.is_varying:
            with self.braces(guard.strip()):
                self.line(f"{LANE_TYPES[buffer.kind]} spare[LC_TILE] LC_ALIGNED;")
                self.line(
                    f"void *const tile = lc_target_{storage}({self._stream(access)}, spare, LC_TILE);"
                )
                if flag := self.large.get(access):
                    stream = f"LC_ALL(lc_stream((char *)tile + u * LC_BYTES, {vector}));"
                    self.line(f"if (tile != spare && lc_can_stream({flag}, tile)) {stream}")
                self.line("else " * bool(flag) + f"LC_ALL({put}(tile, u, {vector}));")
                self.line(f"lc_flush_{storage}({self._stream(access)}, spare, LC_TILE);")
        elif not buffer.is_folded:
            self.line(f"lc_put_{storage}({self.start(access)}, {self.scalar(value)});")
        elif is_plain and access.is_varying and buffer.kind == "float":
            self.line(f"{guard}LC_ALL(lc_{buffer.op}_lanes({self._stream(access)}, u, {vector}));")
        elif is_plain and is_in_lanes and buffer.kind == "float":
            with self.braces(""):
                self.declare("lc_vec", "terms", True, vector)
                dead = f"lc_live(terms[u], LC_LIVE, {neutral(buffer.op, 'float')})"
                self.line(f"if (LC_RARELY(live < LC_TILE)) LC_ALL(terms[u] = {dead});")
                self.line(
                    f"{guard}lc_fold_{buffer.op}_float({self.start(access)}, {_total(buffer)});"
                )
        elif access.is_a_run and buffer.kind == "float":
            ends = (self._is_inside(access, lane) for lane in ("0", "(lc_imin(live, LC_TILE) - 1)"))
            fold = f"LC_ALL(lc_{buffer.op}_lanes({self._stream(access)}, u, {vector}))"
            self.line(f"if ({' && '.join(ends)}) {fold}; else")
            self._write_each_lane(f"lc_fold_{buffer.op}_float", access, value)
        else:
            self._write_each_lane(f"lc_fold_{buffer.op}_{buffer.kind}", access, value)

    def clear(self, bins: ir.Buffer) -> None:
        cells = self.block.extent(bins.dims[0]) + " * LC_TILE" * self.kernel.is_across_rows
        self.line(f"lc_clear_{bins.op}_{bins.kind}({bins.name}, {cells});")

    def _write_each_lane(self, function: str, access: ir.Access, value: ir.Var) -> None:
        is_in_lanes = any(loop.counter.is_lanes for loop in self.loops)
        term = f"{value.name}_lanes[l]" if value.is_varying else self.scalar(value)
        write = f"{function}({self.start(access, 'l')}, {term})"
        with self.braces(""):
            self._spill(access, value)
            if access.buffer.is_folded and (is_one_cell := self._is_one_cell(access)):
                with self.braces(f"if ({is_one_cell})", " else"):
                    self.declare(VECTOR_TYPES[value.kind], "terms", True, self.vector(value))
                    self.line(f"{function}({self.start(access)}, {_total(access.buffer)});")
            if are_inside := self._are_inside(access):
                self.line(
                    f"if ({are_inside}) {{ LC_BY_FOURS for (int l = 0; l < LC_TILE; ++l) {write}; }} else"
                )
            write = f"if ({self._is_inside(access, 'l') or 1}) {write}"
            count = "lc_imin(live, LC_TILE)" if is_in_lanes else "1"
            self.line(f"LC_ROLLED for (int l = 0, count = (int){count}; l < count; ++l) {write};")


def _total(buffer: ir.Buffer) -> str:
    """The scalar fold of a tile that is named `terms`."""
    join = "add" if buffer.op == "sum" else buffer.op
    if buffer.kind == "int":
        return f"lc_vacross_{buffer.op}(LC_JOINED(lc_v{join}, terms))"
    return f"lc_across_{join}(LC_JOINED(lc_{join}, terms))[0]"


def row_cell_bytes(buffer: ir.Buffer) -> str:
    """Across rows, a kept value is stored as the vectors that hold it."""
    return (
        str(item_bytes(buffer)) if buffer.role == "bins" else f"sizeof({LANE_TYPES[buffer.kind]})"
    )
