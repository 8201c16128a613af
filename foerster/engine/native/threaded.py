"""Threaded code: an interpreter's handlers as functions that each jump straight to the next one.

That keeps operands in registers, and gives the CPU's branch predictor a separate history for every
operation. Each also hands on one vector.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding, ir

from foerster.engine.native.lanes import DOUBLE, INT64, VECTOR, WIDTH, Cursor, Lanes
from foerster.engine.native.memory import intrinsic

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
        builder, element = self.code.builder, INT64 if of_integers else DOUBLE
        address = builder.inttoptr(self.number(field).value, element.as_pointer())
        return Cursor(builder, address, element)

    def go_back(self, count: Lanes, condition: Lanes) -> None:
        """Run next the instruction that is `count` before this one, if the condition holds."""
        builder, earlier = self.code.builder, self.code + count * -self.fields
        chosen = builder.select(condition.value, earlier.start, self.following.start)
        self.following = Cursor(builder, chosen, INT64)


def threaded(handlers: Sequence[Callable[[Frame], None] | None], fields: int) -> Any:
    """A function for kernels, which runs code up to the first instruction without a handler.

    It takes and returns a pointer to an instruction, whose first field is its handler's place.
    """

    def dispatch(table: ir.Value, code: Cursor, held: ir.Value, tail: bool | str) -> ir.Value:
        function = code.builder.load(code.builder.gep(table, [INT64(0), code.first().value]))
        return code.builder.call(function, [code.start, held], cconv=_CONVENTION, tail=tail)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        kind, module = ir.FunctionType(values[0].type, [values[0].type, VECTOR]), builder.module
        distinct = enumerate(dict.fromkeys(handlers))
        functions = {handler: ir.Function(module, kind, f"run.{k}") for k, handler in distinct}
        table = ir.GlobalVariable(
            module, ir.ArrayType(kind.as_pointer(), len(handlers)), "handlers"
        )
        table.initializer = table.value_type([functions[handler] for handler in handlers])
        table.linkage, table.global_constant = "internal", True
        for function in functions.values():
            function.linkage, function.calling_convention = "internal", _CONVENTION
        for handler, function in functions.items():
            frame = Frame(function, fields)
            if handler:
                handler(frame)
                frame.code.builder.ret(
                    dispatch(table, frame.following, frame.held.value, "musttail")
                )
            else:
                frame.code.builder.ret(frame.code.start)
        return dispatch(table, Cursor(builder, values[0], INT64), VECTOR([0.0] * WIDTH), False)

    @intrinsic
    def run(context: Any, code: Any) -> Any:
        return code(code), emit

    return run
