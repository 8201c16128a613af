"""The tape's instruction set, and the LLVM glue that decodes and dispatches it."""

import inspect
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple, cast

from llvmlite import ir
from numba import types

from foerster.engine import vectors
from foerster.engine.formulas import ARITHMETIC, FORMULAS
from foerster.engine.lanes import DOUBLE, INT64, VECTOR, WIDTH, Cursor, emit_sweep, splat
from foerster.engine.log_totals import SPLITS, emit_total
from foerster.engine.memory import intrinsic

# Operations that loop on their values, and so run one element at a time.
ITERATIVE = (
    "log_betainc", "log_gammainc", "log_gammaincc",
    "log_gamma_variate", "poisson_variate", "binomial_variate",
)  # fmt: skip
_SUMS = ("dot", "total", "gated_dot", "gated_total")
SINGLE = ("splat", *_SUMS, *(f"total_{op}" for op in SPLITS))
_STRUCTURAL = (
    "stop", *SINGLE, "sum", "max", "broadcast", "cumsum", "recurrence",
    "take", "scatter", "take_checked", "scatter_checked", "matmul", "cholesky", "solve_triangular",
    "uniform", "normal", "call", "enter_loop", "read_row", "write_row", "repeat_loop",
)  # fmt: skip
# The commonest operations have a second form for a single vector, which needs no loop.
_COMMON = (
    "exp", "exp_product", "log", "log1p", "decay", "softplus", "expit", "share", "dot", "total",
)  # fmt: skip
SHORT = {name: f"short_{name}" for name in (*ARITHMETIC, *_COMMON)}
Op: Any = cast(Any, IntEnum)("Op", [*FORMULAS, *_STRUCTURAL, *ITERATIVE, *SHORT.values()])


class Instruction(NamedTuple):
    """`out`, `a`, `b` and `c` are addresses; `n`, `i`, `j` and `k` are sizes and flags.

    A single number fills a whole vector, so an elementwise operation needs no scalar variant: its
    `i`, `j` and `k` mask the position in `a`, `b` and `c`, with -1 for an array and 0 for a number.
    """

    op: int
    out: int = 0
    a: int = 0
    b: int = 0
    c: int = 0
    n: int = 0
    i: int = 0
    j: int = 0
    k: int = 0


FIELDS = len(Instruction._fields)
ADDRESSES = slice(1, 5)
_INSTRUCTION = types.NamedUniTuple(types.int64, FIELDS, Instruction)


@intrinsic
def fetch(context: Any, code: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        fields = [builder.load(builder.gep(values[0], [INT64(i)])) for i in range(FIELDS)]
        return context.make_tuple(builder, _INSTRUCTION, fields)

    return _INSTRUCTION(code), emit


def _field(builder: ir.IRBuilder, code: ir.Value, name: str) -> ir.Value:
    return builder.load(builder.gep(code, [INT64(Instruction._fields.index(name))]))


def _pointer(builder: ir.IRBuilder, code: ir.Value, name: str) -> ir.Value:
    return builder.inttoptr(_field(builder, code, name), DOUBLE.as_pointer())


def _arity(formula: Any) -> int:
    return len(inspect.signature(formula).parameters)


def _emit_formula(builder: ir.IRBuilder, code: ir.Value, name: str, is_short: bool) -> None:
    arity = _arity(FORMULAS[name])
    out, *sources = (_pointer(builder, code, field) for field in ("out", *"abc"[:arity]))

    def emit(out: ir.Value, sources: Iterable[ir.Value]) -> None:
        result = FORMULAS[name](*(Cursor(builder, source, DOUBLE).get() for source in sources))
        Cursor(builder, out, DOUBLE).set(result)

    if is_short:
        emit(out, sources)
        return
    n, *masks = (_field(builder, code, field) for field in "nijk"[: arity + 1])
    entry, loop, done = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    position = builder.phi(INT64)
    position.add_incoming(INT64(0), entry)
    operands = (builder.gep(x, [builder.and_(position, mask)]) for x, mask in zip(sources, masks))
    emit(builder.gep(out, [position]), operands)
    following = builder.add(position, INT64(WIDTH))
    position.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, n), loop, done)
    builder.position_at_end(done)


def _emit_single(builder: ir.IRBuilder, code: ir.Value, name: str, is_short: bool) -> None:
    """The instructions that make a single number, and fill a vector with it."""
    out, a, b, c = (_pointer(builder, code, field) for field in ("out", *"abc"))
    n = _field(builder, code, "n")
    if is_short:
        builder.assume(builder.icmp_unsigned("<", builder.sub(n, INT64(1)), INT64(WIDTH)))
    if name == "splat":
        number = builder.load(a)
    elif (op := name.removeprefix("total_")) in SPLITS:
        number = emit_total(builder, op, n, (a, b, c)[: _arity(SPLITS[op])])
    else:
        body = getattr(vectors, name).formula
        (number,) = emit_sweep(builder, body, n, [(x, DOUBLE) for x in (a, b, c)[: _arity(body)]])
    Cursor(builder, out, DOUBLE).set(splat(builder, number))


@intrinsic
def run_formulas(context: Any, code: Any) -> Any:
    """Run `FORMULAS`, splats and sums from `code` on, and return the first other instruction.

    Each is a small function that jumps straight to the next one's, which keeps its operands in
    registers and gives the CPU's branch predictor a separate history for every operation.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        # An unused vector argument stops LLVM from clearing the vector registers at every jump.
        kind, module = ir.FunctionType(values[0].type, [values[0].type, VECTOR]), builder.module
        names = [*FORMULAS, *SINGLE, *SHORT.values(), "other"]
        handlers = {name: ir.Function(module, kind, f"run.{name}") for name in names}
        entries = [handlers.get(name, handlers["other"]) for name in ("other", *Op.__members__)]
        table = ir.GlobalVariable(module, ir.ArrayType(kind.as_pointer(), len(entries)), "handlers")
        table.initializer, table.global_constant = table.value_type(entries), True
        table.linkage = "internal"

        def dispatch(builder: ir.IRBuilder, code: ir.Value, unused: Any, tail: Any) -> ir.Value:
            handler = builder.load(builder.gep(table, [INT64(0), _field(builder, code, "op")]))
            return builder.call(handler, [code, unused], tail=tail)

        for name, handler in handlers.items():
            handler.linkage = "internal"
            body, (here, unused) = ir.IRBuilder(handler.append_basic_block()), handler.args
            if name == "other":
                body.ret(here)
                continue
            op = name.removeprefix("short_")
            (_emit_single if op in SINGLE else _emit_formula)(body, here, op, op != name)
            body.ret(dispatch(body, body.gep(here, [INT64(FIELDS)]), unused, "musttail"))
        return dispatch(builder, values[0], VECTOR([0.0] * WIDTH), False)

    return code(code), emit


@intrinsic
def call_address(context: Any, function: Any, first: Any, second: Any) -> Any:
    """Call the C function `void function(int64, int64)`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [INT64, INT64])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), emit
