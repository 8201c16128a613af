"""The handlers of the light instructions, whose work would be dwarfed by a call.

A short result is stored, and also handed to the next instruction in a register.
"""

from collections.abc import Callable
from functools import partial

from foerster.engine.native.lanes import WIDTH, Lanes, arity, emit_sweep, splat, steps
from foerster.engine.native.threaded import Frame, threaded
from foerster.engine.numeric import vectors
from foerster.engine.vm.formulas import FORMULAS
from foerster.engine.vm.instructions import FIELDS, LOOPING, SHORT, SINGLE, Op
from foerster.engine.vm.log_totals import SPLITS, emit_total

_OUT, _A, _B, _C, _N, _I, _J, _K = range(1, FIELDS)


def _finish(frame: Frame, result: Lanes) -> None:
    frame.array(_OUT).set(result)
    frame.held = result


def _short_formula(op: str, form: int, frame: Frame) -> None:
    fields = range(_A, _A + arity(FORMULAS[op]))
    operands = (frame.held if k == form else frame.array(x).get() for k, x in enumerate(fields, 1))
    _finish(frame, FORMULAS[op](*operands))


def _formula(op: str, frame: Frame) -> None:
    out, n = frame.array(_OUT), frame.number(_N)
    operands = [(frame.array(_A + k), frame.number(_I + k)) for k in range(arity(FORMULAS[op]))]
    with steps(n.like(0), n, WIDTH) as at:
        (out + at).set(FORMULAS[op](*((x + (at & mask)).get() for x, mask in operands)))


def _single(op: str, frame: Frame, is_short: bool = False) -> None:
    """An instruction that makes a single number, and fills a vector with it."""
    n, operands = frame.number(_N), [frame.array(x) for x in (_A, _B, _C)]
    if is_short:
        n.builder.assume(((n - 1) & -WIDTH == 0).value)
    if op == "splat":
        number = operands[0].first()
    elif (inner := op.removeprefix("total_")) in SPLITS:
        number = emit_total(inner, n, operands[: arity(SPLITS[inner])])
    else:
        body = getattr(vectors, op).formula
        (number,) = emit_sweep(body, n, operands[: arity(body)])
    _finish(frame, splat(number))


def _looping(op: str, frame: Frame) -> None:
    """An instruction of a loop, where b is the address of its counter and a row has n numbers."""
    out, source, n = frame.array(_OUT), frame.array(_A), frame.number(_N)
    step = (counter := frame.array(_B, of_integers=True)).first()
    if op == "enter_loop":
        counter.set_first(step.like(0))
    elif op == "repeat_loop":  # n times in all, from the instruction that is i back
        counter.set_first(step + 1)
        frame.go_back(frame.number(_I), step + 1 < n)
    elif op == "read_number":
        out.set(splat((source + step).first()))
    else:
        rows = [out + step * n, source] if op == "write_row" else [out, source + step * n]
        emit_sweep(vectors.copy.formula, n, rows)


_HANDLERS: dict[str, Callable[[Frame], None]] = {
    **{op: partial(_formula, op) for op in FORMULAS},
    **{op: partial(_single, op) for op in SINGLE},
    **{op: partial(_looping, op) for op in LOOPING},
    **{name: partial(_short_formula, op, form) for (op, form), name in SHORT.items()},
    **{SHORT[op, 0]: partial(_single, op, is_short=True) for op in SINGLE if (op, 0) in SHORT},
}
run_light = threaded([None, *map(_HANDLERS.get, Op.__members__)], FIELDS)  # opcodes start at 1
