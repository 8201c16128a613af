"""Threaded code: an interpreter's handlers as functions that each jump straight to the next one.

That keeps operands in registers, and gives the CPU's branch predictor a separate history for every
operation. Each also hands on one vector.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from foerster.engine.native.lanes import DOUBLE, INT64, VECTOR, WIDTH, Cursor, Lanes, primitive

# Windows's own convention passes a vector by a pointer into the caller's frame, which a jump has
# already given up. So x86 uses Linux's everywhere. Arm's conventions all pass it in registers.
_CONVENTION = "x86_64_sysvcc" if binding.get_process_triple().startswith("x86_64") else "ccc"


class Frame:
    """What a handler sees: its instruction, which is a row of integers, and the vector `held`."""

    def __init__(self, function: ir.Function, fields: int) -> None:
        builder = ir.IRBuilder(function.append_basic_block())
        self.code, self.fields = Cursor(builder, function.args[0], INT64), fields
        self.held, self.following = Lanes(builder, function.args[1]), self.code + fields

    def number(self, field: int) -> Lanes:
        return (self.code + field).first()

    def array(self, field: int, of_integers: bool = False) -> Cursor:
        """The array whose address is in a field."""
        return self.number(field).cursor(INT64 if of_integers else DOUBLE)

    def go_back(self, count: Lanes, condition: Lanes) -> None:
        """Run next the instruction that is `count` before this one, if the condition holds."""
        builder, earlier = self.code.builder, self.code + count * -self.fields
        chosen = builder.select(condition.value, earlier.value, self.following.value)
        self.following = Cursor(builder, chosen, INT64)


def threaded(handlers: Sequence[Callable[[Frame], None] | None], fields: int) -> Any:
    """A function for kernels, which runs code up to the first instruction without a handler.

    It takes and returns the address of an instruction, whose first field is its handler's place.
    """

    def dispatch(table: ir.Value, code: Cursor, held: ir.Value, tail: bool | str) -> ir.Value:
        function = code.builder.load(code.builder.gep(table, [INT64(0), code.first().value]))
        return code.builder.call(function, [code.value, held], cconv=_CONVENTION, tail=tail)

    def run(address: Lanes) -> Lanes:
        builder, pointer, module = address.builder, INT64.as_pointer(), address.builder.module
        kind = ir.FunctionType(pointer, [pointer, VECTOR])
        distinct = enumerate(dict.fromkeys(handlers))
        functions = {handler: ir.Function(module, kind, f"run.{k}") for k, handler in distinct}
        entries = ir.Constant.literal_array([functions[handler] for handler in handlers])
        table = cgutils.global_constant(module, "handlers", entries)
        for function in functions.values():
            function.linkage, function.calling_convention = "internal", _CONVENTION
        for handler, function in functions.items():
            frame = Frame(function, fields)
            stop = frame.code.value
            if handler:
                handler(frame)
                stop = dispatch(table, frame.following, frame.held.value, "musttail")
            frame.code.builder.ret(stop)
        stop = dispatch(table, address.cursor(INT64), VECTOR([0.0] * WIDTH), False)
        return Lanes(builder, builder.ptrtoint(stop, INT64))

    return primitive(lambda address: types.int64(types.int64), run)
