"""The light instructions, as LLVM functions that each jump straight to the next one's.

That keeps operands in registers, and gives the CPU's branch predictor a separate history for every
operation. Each also hands on one vector, the last short result.
"""

from typing import Any

from llvmlite import binding, ir

from foerster.engine.native.lanes import (
    DOUBLE,
    INT64,
    VECTOR,
    WIDTH,
    Cursor,
    Lanes,
    arity,
    emit_sweep,
    splat,
)
from foerster.engine.native.memory import intrinsic
from foerster.engine.numeric import vectors
from foerster.engine.vm.formulas import FORMULAS
from foerster.engine.vm.instructions import FIELDS, LOOPING, SHORT, SINGLE, Instruction, Op
from foerster.engine.vm.log_totals import SPLITS, emit_total

# Windows's own convention passes a vector by a pointer into the caller's frame, which a jump has
# already given up. So x86 uses Linux's everywhere. Arm's conventions all pass it in registers.
_CONVENTION = "x86_64_sysvcc" if binding.get_process_triple().startswith("x86_64") else "ccc"


class _Handler:
    """Emits one operation. It may change `held`, the vector handed on, and `following`."""

    def __init__(self, function: ir.Function) -> None:
        self.builder = builder = ir.IRBuilder(function.append_basic_block())
        self.code, self.held = function.args[0], Lanes(builder, function.args[1])
        self.following = builder.gep(self.code, [INT64(FIELDS)])
        self.out, *self.operands = (
            builder.inttoptr(self.field(name), DOUBLE.as_pointer()) for name in ("out", *"abc")
        )

    def field(self, name: str) -> ir.Value:
        place = INT64(Instruction._fields.index(name))
        return self.builder.load(self.builder.gep(self.code, [place]))

    def vector(self, pointer: ir.Value, offset: ir.Value = INT64(0)) -> Cursor:  # noqa: B008
        return Cursor(self.builder, self.builder.gep(pointer, [offset]), DOUBLE)

    def finish(self, result: Lanes) -> None:
        self.vector(self.out).set(result)
        self.held = result

    def short_formula(self, op: str, form: int) -> None:
        sources = enumerate(self.operands[: arity(FORMULAS[op])], 1)
        self.finish(
            FORMULAS[op](*(self.held if k == form else self.vector(x).get() for k, x in sources))
        )

    def formula(self, op: str) -> None:
        builder, formula = self.builder, FORMULAS[op]
        n, *masks = map(self.field, "nijk"[: arity(formula) + 1])
        entry, loop, done = (
            builder.block,
            builder.append_basic_block(),
            builder.append_basic_block(),
        )
        builder.branch(loop)
        builder.position_at_end(loop)
        position = builder.phi(INT64)
        position.add_incoming(INT64(0), entry)
        offsets = (builder.and_(position, mask) for mask in masks)
        operands = [self.vector(x, offset).get() for x, offset in zip(self.operands, offsets)]
        self.vector(self.out, position).set(formula(*operands))
        following = builder.add(position, INT64(WIDTH))
        position.add_incoming(following, builder.block)
        builder.cbranch(builder.icmp_signed("<", following, n), loop, done)
        builder.position_at_end(done)

    def single(self, op: str, is_short: bool) -> None:
        """The instructions that make a single number, and fill a vector with it."""
        builder, n = self.builder, self.field("n")
        if is_short:
            builder.assume(builder.icmp_unsigned("<", builder.sub(n, INT64(1)), INT64(WIDTH)))
        if op == "splat":
            number = builder.load(self.operands[0])
        elif (inner := op.removeprefix("total_")) in SPLITS:
            number = emit_total(builder, inner, n, self.operands[: arity(SPLITS[inner])])
        else:
            body = getattr(vectors, op).formula
            arrays = [(x, DOUBLE) for x in self.operands[: arity(body)]]
            (number,) = emit_sweep(builder, body, n, arrays)
        self.finish(splat(builder, number))

    def looping(self, op: str) -> None:
        """b is the address of the loop's counter, and a row has n numbers."""
        builder, (source, counter, _), n = self.builder, self.operands, self.field("n")
        counter = builder.bitcast(counter, INT64.as_pointer())
        step = builder.load(counter)
        if op == "enter_loop":
            builder.store(INT64(0), counter)
        elif op == "repeat_loop":  # n times in all, from the instruction that is i back
            builder.store(done := builder.add(step, INT64(1)), counter)
            top = builder.gep(self.code, [builder.mul(self.field("i"), INT64(-FIELDS))])
            self.following = builder.select(builder.icmp_signed("<", done, n), top, self.following)
        elif op == "read_number":
            self.vector(self.out).set(splat(builder, builder.load(builder.gep(source, [step]))))
        else:
            row = [builder.mul(step, n)]
            out = builder.gep(self.out, row) if op == "write_row" else self.out
            source = builder.gep(source, row) if op == "read_row" else source
            emit_sweep(builder, vectors.copy.formula, n, [(out, DOUBLE), (source, DOUBLE)])

    def emit(self, op: str, form: int | None) -> None:
        if op in SINGLE:
            self.single(op, form is not None)
        elif op in LOOPING:
            self.looping(op)
        elif form is None:
            self.formula(op)
        else:
            self.short_formula(op, form)


@intrinsic
def run_light(context: Any, code: Any) -> Any:
    """Run from `code` on, and return the first instruction that has no handler."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind, module = ir.FunctionType(values[0].type, [values[0].type, VECTOR]), builder.module
        forms = {op: (op, None) for op in (*FORMULAS, *SINGLE, *LOOPING)}
        names = forms | {name: key for key, name in SHORT.items()}
        functions = {name: ir.Function(module, kind, f"run.{name}") for name in (*names, "other")}
        entries = [functions.get(name, functions["other"]) for name in ("other", *Op.__members__)]
        table = ir.GlobalVariable(module, ir.ArrayType(kind.as_pointer(), len(entries)), "handlers")
        table.initializer, table.global_constant = table.value_type(entries), True
        for item in (table, *functions.values()):
            item.linkage = "internal"
        for function in functions.values():
            function.calling_convention = _CONVENTION

        def dispatch(builder: ir.IRBuilder, code: ir.Value, held: ir.Value, tail: Any) -> ir.Value:
            function = builder.load(builder.gep(table, [INT64(0), builder.load(code)]))
            return builder.call(function, [code, held], cconv=_CONVENTION, tail=tail)

        ir.IRBuilder(functions["other"].append_basic_block()).ret(functions["other"].args[0])
        for name, (op, form) in names.items():
            handler = _Handler(functions[name])
            handler.emit(op, form)
            body = handler.builder
            body.ret(dispatch(body, handler.following, handler.held.value, "musttail"))
        return dispatch(builder, values[0], VECTOR([0.0] * WIDTH), False)

    return code(code), emit
