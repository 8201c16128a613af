"""Reverse-mode differentiation, from graph to graph."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from foerster.engine import graph
from foerster.engine.compile.tape import value
from foerster.engine.graph import ONE, ZERO, Node, apply, matmul, reshape, rewrite, times, transpose
from foerster.engine.graph.poles import Poles


def _over(x: Node) -> Node:
    return apply("reciprocal", x)


def _bell(x: Node, rate: float) -> Node:
    return apply("exp", apply("square", x) * -rate)


def _incomplete(op: str, log_density: Callable[..., Node], sign: float = 1.0) -> tuple[Any, ...]:
    """The log of a regularised incomplete function: its last argument is the limit of the integral.

    The derivatives in the shapes have no closed form, and are central differences (good to 1e-9).
    """

    def in_shape(which: int) -> Callable[..., Any]:
        def rule(y: Node, *args: Node) -> tuple[Node, ...]:
            step = apply("minimum", args[which], apply("sqrt", args[which])) * 2.0**-16
            up, down = (
                apply(op, *args[:which], args[which] + h, *args[which + 1 :]) for h in (step, -step)
            )
            return up - down, _over(step * 2.0)

        return rule

    shapes = range(2 if op == "log_betainc" else 1)
    return (*map(in_shape, shapes), lambda y, *args: (sign, apply("exp", log_density(*args) - y)))


def _log_gamma_density(a: Node, x: Node) -> Node:
    return apply("gate", a - 1, apply("log", x)) - x - apply("gammaln", a)


def _log_beta_density(a: Node, b: Node, x: Node) -> Node:
    kernel = apply("gate", a - 1, apply("log", x)) + apply("gate", b - 1, apply("log1p", -x))
    return kernel + apply("log_rising", a, b) - apply("gammaln", b)


_ROOT_PI, _ROOT_TWO_PI = math.sqrt(math.pi), math.sqrt(2 * math.pi)

# For each operand, the partial derivative as factors, from the result y and the operands.
PARTIALS: dict[str, tuple[Any, ...]] = {
    "add": (lambda y, a, b: (), lambda y, a, b: ()),
    "subtract": (lambda y, a, b: (), lambda y, a, b: (-1.0,)),
    "multiply": (lambda y, a, b: (b,), lambda y, a, b: (a,)),
    "gate": (lambda y, a, b: (b,), lambda y, a, b: (a,)),
    "divide": (lambda y, a, b: (_over(b),), lambda y, a, b: (-1.0, y, _over(b))),
    "negative": (lambda y, x: (-1.0,),),
    "square": (lambda y, x: (2.0, x),),
    "reciprocal": (lambda y, x: (-1.0, y, y),),
    "absolute": (lambda y, x: (apply("less", 0, x) - apply("less", x, 0),),),
    "sqrt": (lambda y, x: (0.5, _over(y)),),
    "maximum": (
        lambda y, a, b: (apply("less", b, a),),
        lambda y, a, b: (apply("less_equal", a, b),),
    ),
    "minimum": (
        lambda y, a, b: (apply("less", a, b),),
        lambda y, a, b: (apply("less_equal", b, a),),
    ),
    "where": (
        None,
        lambda y, c, a, b: (apply("not_equal", c, 0),),
        lambda y, c, a, b: (apply("equal", c, 0),),
    ),
    "exp": (lambda y, x: (y,),),
    "expm1": (lambda y, x: (y + 1,),),
    "log": (lambda y, x: (_over(x),),),
    "scaled_log": (lambda y, x, factor, low: (factor, _over(x)), None, None),
    "fmod": (lambda y, a, b: (), lambda y, a, b: (y - a, _over(b))),
    "log1p": (lambda y, x: (_over(x + 1),),),
    "power": (
        lambda y, a, b: (apply("gate", b, apply("power", a, b - 1)),),
        lambda y, a, b: (apply("gate", y, apply("log", a)),),
    ),
    "tanh": (lambda y, x: (1 - y * y,),),
    "sin": (lambda y, x: (apply("cos", x),),),
    "cos": (lambda y, x: (-1.0, apply("sin", x)),),
    "arcsin": (lambda y, x: (_over(apply("sqrt", (1 - x) * (x + 1))),),),
    "arctan": (lambda y, x: (_over(x * x + 1),),),
    "softplus": (lambda y, x, decay: (apply("expit", x, decay),), None),
    "expit": (lambda y, x, decay: (decay / apply("square", decay + 1),), None),
    "add_logs": (
        lambda y, a, b, decay: (apply("expit", a - b, decay),),
        lambda y, a, b, decay: (apply("expit", b - a, decay),),
        None,
    ),
    "share": (lambda y, x, peak: (y,), None),
    "erf": (lambda y, x: (2 / _ROOT_PI, _bell(x, 1)),),
    "erfc": (lambda y, x: (-2 / _ROOT_PI, _bell(x, 1)),),
    "erfcx": (lambda y, x: (2.0, x * y - 1 / _ROOT_PI),),
    "ndtr": (lambda y, x: (1 / _ROOT_TWO_PI, _bell(x, 0.5)),),
    "log_ndtr": (lambda y, x: (2 / _ROOT_TWO_PI, _over(apply("erfcx", x * -math.sqrt(0.5)))),),
    "ndtri": (lambda y, x: (_ROOT_TWO_PI, _bell(y, -0.5)),),
    "gammaln": (lambda y, x: (apply("digamma", x),),),
    "digamma": (lambda y, x: (apply("trigamma", x),),),
    "log_rising": (
        lambda y, a, n: (apply("digamma", a + n) - apply("digamma", a),),
        lambda y, a, n: (apply("digamma", a + n),),
    ),
    "log_betainc": _incomplete("log_betainc", _log_beta_density),
    "log_gammainc": _incomplete("log_gammainc", _log_gamma_density),
    "log_gammaincc": _incomplete("log_gammaincc", _log_gamma_density, -1.0),
}
_SELECTS = ("where", "maximum", "minimum", "gate", "add_logs", "share")
_SKIPPING = ("max", "loop", "recurrence", "log_recurrence", "matrix_recurrence")
_FLAT = (
    "less", "less_equal", "equal", "not_equal", "floor", "decay", "decay_apart", "shift", "peak",
)  # fmt: skip


class Cotangent(NamedTuple):
    """The derivative of the output in a node, as scale × gate × array.

    Single numbers gather in `scale`, so they cost no pass over an array. `array` is a single number
    too where the derivative is the same throughout. A `gate` is zero wherever an element goes
    unused, and there it hides whatever `array` holds, NaN included.
    """

    scale: Node
    array: Node = ONE
    gate: Node | None = None

    def times(self, factor: Node | float) -> Cotangent:
        scale, array, gate = self
        if not isinstance(factor, Node) or (factor.size == 1 and gate is None):
            return Cotangent(times(scale, _single(factor)), array, gate)
        return Cotangent(scale, array * factor, gate)

    def unscaled(self) -> Node:
        if self.gate is None or self.array is ONE:
            return _single(self.gate or self.array)
        return _single(apply("gate", self.gate, self.array))

    def spread(self, shape: graph.Shape) -> Node:
        """All but the scale, at full size."""
        return graph.broadcast_to(self.unscaled(), shape)

    def value(self, shape: graph.Shape) -> Node:
        return graph.broadcast_to(self.unscaled() * self.scale, shape)


def _single(x: Any) -> Any:
    return reshape(x, ()) if isinstance(x, Node) and x.size == 1 else x


def _cotangent(scale: Node, array: Node, gated: bool) -> Cotangent:
    if gated:
        return Cotangent(scale, ONE, array)
    return Cotangent(times(scale, _single(array))) if array.size == 1 else Cotangent(scale, array)


def _elementwise(node: Node, which: int, g: Cotangent, poles: Poles) -> Cotangent:
    if (is_regular := poles.gate(node)) is not None:
        g = g._replace(gate=is_regular if g.gate is None else apply("gate", g.gate, is_regular))
    factors = PARTIALS[node.op][which](node, *node.args)
    if node.op in _SELECTS and not (node.op == "gate" and which == 0):
        gate = factors[0] if g.gate is None else apply("gate", g.gate, factors[0])
        g = g._replace(gate=gate)
    else:
        for factor in factors:
            g = g.times(factor)
    if node.args[which].size == node.size:
        return g
    array = g.unscaled()
    if array.size == 1:
        return g.times(float(node.size))
    return _cotangent(g.scale, graph.sum_all(array), g.gate is not None)


def _structural(node: Node, which: int, g: Node) -> Node:
    """The cotangent of one argument of a node that is not elementwise, in any shape of its size."""
    op, x = node.op, node.args[which]
    if op in ("sum", "max"):
        spread = Node("broadcast", (g,), x.shape, node.attr)
        if op == "sum":
            return spread
        ties = apply("equal", x, Node("broadcast", (node,), x.shape, node.attr))
        share = g / Node("sum", (ties,), node.shape, node.attr)
        return ties * Node("broadcast", (share,), x.shape, node.attr)
    if op == "broadcast":
        return Node("sum", (g,), x.shape, node.attr)
    if op == "cumsum":
        return Node(op, (g,), x.shape, (*node.attr[:3], not node.attr[3]))
    if op in ("take", "scatter"):
        return Node("scatter" if op == "take" else "take", (g, node.args[1]), x.shape, node.attr)
    if op == "transpose":
        return transpose(g)
    if op == "matmul":
        a, b = node.args
        if which == 0 and a.shape[0] == 1:  # for a vector, read the matrix as it already lies
            return Node(op, (b, transpose(g)), (a.size, 1))
        if which == 1 and b.shape[1] == 1:
            return Node(op, (transpose(g), a), (1, b.size))
        return matmul(transpose(a), g) if which else matmul(g, transpose(b))
    if op in ("solve_triangular", "solve_transposed"):
        in_b = graph.solve_lower(node.args[0], g, op == "solve_triangular")
        left, right = (in_b, node) if op == "solve_triangular" else (node, in_b)
        below = graph.constant(-np.tri(x.shape[0]))
        return in_b if which else matmul(left, transpose(right)) * below
    if op == "cholesky":
        return Node("cholesky_slopes", (node, g), x.shape)
    if op == "call" and node.size == x.size + 1:
        return graph.segment(g, 0, ()) * graph.segment(node, 1, x.shape)
    raise TypeError(
        f"{node.attr if op == 'call' else op} has no gradient. Use fo.Metropolis or fo.SMC."
    )


def _backwards(x: Node) -> Node:
    return graph.rearrange(x, lambda at: at[..., ::-1])


def _through_loop(node: Node, g: Node, wanted: Sequence[bool]) -> list[Node]:
    """Run the adjoint recurrence backwards; rows and closures then follow for all steps at once."""
    body = node.attr
    _, rows, _ = body.group(node.args)
    outer = dict(zip(body.closures, body.group(node.args)[2]))
    fresh = {x: graph.placeholder(x.shape) for x in (*body.states, *body.rows)}
    adjoints = [graph.placeholder(state.shape) for state in body.states]
    inputs = (*body.states, *body.rows, *body.closures)
    needed = [x for x, want in zip(inputs, wanted) if want or x in body.states]
    pulled = pull_back(list(zip(body.next, adjoints)), needed, gated=True)
    step = dict(zip(needed, rewrite.substitute(pulled, {**outer, **fresh})))

    values = (*map(rewrite.before_steps, body.histories(node)), *map(rewrite.batch_last, rows))
    per_step = dict(zip(fresh.values(), values))
    direct = {graph.placeholder(s.shape): h for s, h in zip(body.states, body.histories(g))}
    reversed_rows = per_step | {x: rewrite.before_steps(h) for x, h in direct.items()}
    histories = rewrite.recur(
        {a: graph.rearrange(h, lambda at: at[..., -1]) for a, h in zip(adjoints, direct.values())},
        [step[state] + x for state, x in zip(body.states, direct)],
        {x: _backwards(stacked) for x, stacked in reversed_rows.items()},
        body.length,
    )
    later = {a: graph.rearrange(h, lambda at: at[..., -2::-1]) for a, h in zip(adjoints, histories)}
    stack = rewrite.Batch(per_step | later, body.length)
    return [
        *(graph.rearrange(history, lambda at: at[..., -1]) for history in histories),
        *(rewrite.batch_first(stack(step[x])) if x in step else ZERO for x in body.rows),
        *(
            graph.reduce("sum", stack(step[x]), len(x.shape)) if x in step else ZERO
            for x in body.closures
        ),
    ]


def _through_matrix_recurrence(node: Node, g: Node) -> list[Node]:
    """Of one that runs forwards."""
    a, terms, start = node.args
    (steps, k), turned = terms.shape, graph.rearrange(a, lambda at: at.swapaxes(-1, -2))
    direct, states = (graph.segment(x, 0, terms.shape) for x in (g, node))
    adjoints = graph.matrix_recurrence(turned, direct, graph.segment(g, terms.size, (k,)), True)
    later = graph.segment(adjoints, k, terms.shape)
    in_a = apply("gate", transpose(later), reshape(transpose(states), (k, 1, steps)))
    in_a = rewrite.batch_first(in_a) if len(a.shape) > 2 else graph.reduce("sum", in_a, 2)
    return [in_a, later, graph.segment(adjoints, 0, start.shape)]


def _positions(part: Node) -> np.ndarray:
    """Where a segment, or what is taken at a known index, lies in the whole."""
    if part.op == "segment":
        return np.arange(part.attr, part.attr + part.size)
    return (value(part.args[1]).reshape(-1, 1) * part.attr + np.arange(part.attr)).ravel()


def _is_piece(node: Node) -> bool:
    is_few = node.op == "take" and node.args[1].known and 4 * node.size <= node.args[0].size
    return is_few or node.op == "segment"


def _join(node: Node, pieces: list[tuple[Node, Cotangent]]) -> Cotangent:
    """The cotangents of a node's pieces as one array, so that a loop over x[t] stays linear."""
    pieces.sort(key=lambda piece: piece[0].attr)
    scale = pieces[0][1].scale if len(pieces) == 1 else None
    values = [g.spread(part.shape) if scale else g.value(part.shape) for part, g in pieces]
    ends = [0, *(part.attr + part.size for part, _ in pieces)]
    gaps = [start - end for start, end in zip([*(p.attr for p, _ in pieces), node.size], ends)]
    if is_scattered := min(gaps) < 0 or any(part.op == "take" for part, _ in pieces):
        index = np.concatenate([_positions(part) for part, _ in pieces])
        joined = Node("scatter", (graph.pack(values), graph.constant(index)), node.shape, 1)
    else:
        zeros = [[graph.constant(np.zeros(gap))] if gap else [] for gap in gaps]
        joined = graph.pack([x for v, gap in zip(values, zeros) for x in (*gap, v)] + zeros[-1])
    gated = any(g.gate for _, g in pieces) or (
        (is_scattered or max(gaps) > 0) and node.op in PARTIALS
    )
    return _cotangent(scale or ONE, reshape(joined, node.shape), gated)


def _add_up(node: Node, parts: list[Cotangent], pieces: list[tuple[Node, Cotangent]]) -> Cotangent:
    """The sum of a node's cotangents. `pieces` are those of its parts."""
    if len(pieces) > 1:  # each x[0] is a node of its own, but they need no scatter to meet
        same: dict[Any, list[tuple[Node, Cotangent]]] = defaultdict(list)
        for x, g in pieces:
            same[(x.attr, x.shape) if x.op == "segment" else x].append((x, g))
        pieces = [(x[0][0], _add_up(x[0][0], [g for _, g in x], [])) for x in same.values()]
    if len(pieces) <= 3 and all(x.op == "segment" and 2 * x.size > node.size for x, _ in pieces):
        parts += [_join(node, [piece]) for piece in pieces]  # as x[1:] and x[:-1]: no scatter
    else:
        parts.append(_join(node, pieces))
    if len(parts) == 1:
        return parts[0]
    parts.sort(key=lambda part: not part.array.known)  # data keep their scale, and need no copy
    scale, _, gate = parts[0]
    same_scale, same_gate = all(p.scale is scale for p in parts), all(p.gate is gate for p in parts)
    arrays = [_single(part.array) if same_gate else part.unscaled() for part in parts]
    if not same_scale:
        # Where scales differ by a literal only, the part they share can still stay outside.
        literals, rests = zip(*(graph.coefficient(part.scale) for part in parts))
        shared = len(set(rests)) == 1
        scale = times(rests[0], literals[0]) if shared and literals[0] else ONE
        factors = (
            [c / literals[0] for c in literals] if scale is not ONE else [p.scale for p in parts]
        )
        arrays = [array * factor for array, factor in zip(arrays, factors)]
    arrays.sort(key=lambda array: array.size)
    total = sum(arrays[1:], arrays[0])
    if same_gate and gate is not None:
        return Cotangent(scale, total, gate)
    # One use without a gate means that every element is used.
    return _cotangent(scale, total, all(part.gate for part in parts))


def pull_back(
    seeds: Sequence[tuple[Node, Node]], inputs: Sequence[Node], gated: bool = False
) -> list[Node]:
    """The vector-Jacobian product: `seeds` pairs outputs with their cotangents."""
    is_input = set(inputs)
    nodes = graph.order([y for y, _ in seeds], lambda x: x.known or x in is_input)
    active = set(inputs)
    for node in nodes:
        if node.op not in _FLAT and not active.isdisjoint(node.args):
            active.add(node)
    parts: dict[Node, list[Cotangent]] = defaultdict(list)
    pieces: dict[Node, list[tuple[Node, Cotangent]]] = defaultdict(list)
    for output, seed in seeds:
        parts[output].append(_cotangent(ONE, seed, gated))
    results, poles = {}, Poles(inputs_vary=not gated)
    for node in reversed(nodes):
        if node not in active or not node.size or (node not in parts and node not in pieces):
            continue
        g, op = _add_up(node, parts.pop(node, []), pieces.pop(node, [])), node.op
        wanted = [arg in active for arg in node.args]
        if node in is_input:
            results[node] = g.value(node.shape)
        elif op in PARTIALS:
            for which, arg in enumerate(node.args):
                if wanted[which] and PARTIALS[op][which]:
                    parts[arg].append(_elementwise(node, which, g, poles))
        elif _is_piece(node):
            whole = node.args[0]
            is_view = whole.op == "reshape" and whole not in is_input
            pieces[whole.args[0] if is_view else whole].append((node, g))
        elif op in ("reshape", "sum", "pack") and (same := g.unscaled()).size == 1:
            for arg in node.args:
                parts[arg].append(_cotangent(g.scale, same, g.gate is not None))
        else:
            for arg, array in zip(node.args, _arrays(node, g.spread(node.shape), wanted)):
                if array is not None and arg in active:
                    skips = op in _SKIPPING or (op == "take" and arg.op in PARTIALS)
                    gated = skips or g.gate is not None
                    parts[arg].append(_cotangent(g.scale, reshape(array, arg.shape), gated))
    return [results.get(x) or graph.constant(np.zeros(x.shape)) for x in inputs]


def _arrays(node: Node, g: Node, wanted: list[bool]) -> Sequence[Node | None]:
    if node.op == "reshape":
        return [g]
    if node.op == "pack":
        return graph.split(g, [arg.shape for arg in node.args])
    if node.op == "recurrence":
        (factors, terms, _), shift = node.args, int(node.attr)
        first, last = (terms.size, 0) if node.attr else (0, terms.size)
        direct, states = (graph.segment(x, shift, terms.shape) for x in (g, node))
        adjoints = graph.recurrence(factors, direct, graph.segment(g, last, ()), not node.attr)
        later = graph.segment(adjoints, 1 - shift, terms.shape)
        in_factors = apply("gate", later, states)
        in_factors = graph.sum_all(in_factors) if factors.size == 1 else in_factors
        return [in_factors, later, graph.segment(adjoints, first, ())]
    if node.op == "matrix_recurrence" and not node.attr:
        return _through_matrix_recurrence(node, g)
    if node.op == "log_recurrence":
        c, (_, states, room) = node.args[1], node.attr.slopes_in_a
        shapes = [(room,), node.attr.slopes_in_a, c.shape]
        size = sum(map(math.prod, shapes))
        _, in_a, in_c = graph.split(
            Node(f"{node.op}_slopes", (node, g), (size,), node.attr), shapes
        )
        return [graph.rearrange(in_a, lambda at: at[..., :states]), in_c]
    if node.op == "loop":
        return [x if want else None for x, want in zip(_through_loop(node, g, wanted), wanted)]
    if node.op in ("take", "scatter"):
        wanted = wanted[:1]
    return [_structural(node, which, g) if want else None for which, want in enumerate(wanted)]


def gradient(output: Node, inputs: Sequence[Node]) -> list[Node]:
    """The gradient of a single number in each of `inputs`."""
    return pull_back([(output, ONE)], inputs)
