"""How each JAX operation is written in ONNX. A rule gives JAX's result, or refuses by name."""

from __future__ import annotations

import functools
import string
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from upside.exporting import composed
from upside.exporting.graph import Graph, Rule, Value, unsupported
from upside.exporting.indexing import INDEXING_RULES, pad


def _dtype(equation: Any) -> np.dtype:
    return equation.outvars[0].aval.dtype


def _result(equation: Any, name: str) -> Value:
    return Value(name, equation.outvars[0].aval.shape, _dtype(equation))


def _number(graph: Graph, x: Any) -> Any:
    return graph.cast(x, np.int64) if x.dtype == bool else x


def _by_type(**rules: Rule) -> Rule:
    """Choose a rule by the first operand: `bools`, `integers` or `floats`."""

    def choose(graph: Graph, equation: Any, *operands: Any) -> Any:
        dtype = operands[0].dtype
        family = {"b": "bools", "i": "integers", "u": "integers", "f": "floats"}.get(dtype.kind)
        if family not in rules:
            raise unsupported(f"the JAX operation {equation.primitive.name} on {dtype}")
        return rules[family](graph, equation, *operands)

    return choose


def _without(dtype: str, rule: Rule) -> Rule:
    def checked(graph: Graph, equation: Any, *operands: Any) -> Any:
        if any(x.dtype == dtype for x in operands):
            raise unsupported(f"the JAX operation {equation.primitive.name} on {dtype}")
        return rule(graph, equation, *operands)

    return checked


def _direct(kind: str, **attributes: Any) -> Rule:
    return lambda graph, equation, *operands: graph.op(kind, *operands, **attributes)


def _arithmetic(kind: str) -> Rule:
    """The result is brought back into its type, so that integers wrap around."""

    def compute(graph: Graph, equation: Any, *operands: Any) -> str:
        return graph.cast(graph.op(kind, *(_number(graph, x) for x in operands)), _dtype(equation))

    return compute


def _comparison(kind: str) -> Rule:
    return _without("uint64", _arithmetic(kind))


def _composed(function: Callable[..., Any]) -> Rule:
    return lambda graph, equation, *operands: graph.call(function, *operands)


def _real(function: Callable[..., Any]) -> Rule:
    """Compose a function of one float, in at least 32 bits."""
    return _composed(
        lambda x: function(x.astype(jnp.promote_types(x.dtype, jnp.float32))).astype(x.dtype)
    )


def _logic(kind: str) -> Rule:
    return _by_type(bools=_direct(kind), integers=_arithmetic(f"Bitwise{kind}"))


def _extreme(kind: str, beats: Callable[..., Any]) -> Rule:
    choose = _composed(lambda a, b: jnp.where(beats(a, b), a, b))
    return _by_type(floats=_direct(kind), integers=choose, bools=choose)


def _divide_integers(graph: Graph, equation: Any, a: Any, b: Any) -> Value:
    """In JAX a / 0 is −1, and the lowest integer / −1 wraps around. Both would crash a runtime."""
    minus_one = np.array(-1).astype(b.dtype)
    traps = graph.call(lambda b: (b == 0) | ((b < 0) & (b == minus_one)), b)
    divisor = graph.call(lambda traps, b: jnp.where(traps, 1, b), traps, b)
    quotient = _result(equation, graph.op("Div", a, divisor))
    return graph.call(
        lambda traps, b, q: jnp.where(traps, jnp.where(b == 0, minus_one, -q), q),
        traps,
        b,
        quotient,
    )


def _erf(graph: Graph, equation: Any, x: Value) -> Value:
    """Older onnxruntimes give 1 for NaN."""
    erf = _result(equation, _arithmetic("Erf")(graph, equation, x))
    return graph.call(lambda x, erf: jnp.where(x == x, erf, x), x, erf)


def _round(graph: Graph, equation: Any, x: Value) -> Any:
    if equation.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return graph.op("Round", x)
    return graph.call(composed.round_away_from_zero, x)


def _convert(graph: Graph, equation: Any, x: Value) -> Any:
    converted = _result(equation, graph.cast(graph.exact(x), _dtype(equation)))
    if x.dtype.kind == "f" and converted.dtype.kind in "iu":
        return graph.call(composed.saturate, x, converted)
    return converted


def _select(graph: Graph, equation: Any, which: Any, *cases: Any) -> Any:
    if not isinstance(which, Value) and (which == which.flat[0]).all():
        return cases[int(which.flat[0])]
    chosen = _number(graph, cases[0])
    for index, case in enumerate(cases[1:], 1):
        taken = which if which.dtype == bool else graph.op("Equal", which, np.array(index))
        chosen = graph.op("Where", taken, _number(graph, case), chosen)
    return graph.cast(chosen, bool) if cases[0].dtype == bool else chosen


def _fold(combine: Callable[..., Any]) -> Rule:
    """onnxruntime's own reductions pass over NaN, and round large integers."""
    return lambda graph, equation, x: graph.call(
        functools.partial(composed.fold, combine, axes=equation.params["axes"]), x
    )


def _sum_floats(graph: Graph, equation: Any, x: Value) -> Any:
    axes = tuple(equation.params["axes"])
    return graph.cast(graph.op("ReduceSum", x, axes, keepdims=0), x.dtype) if axes else x


def _index_of(extreme: Callable[..., Any]) -> Rule:
    """Find the first extreme entry, or as JAX does the first NaN."""

    def find(graph: Graph, equation: Any, x: Value) -> str:
        (axis,) = equation.params["axes"]
        hits = graph.call(lambda x: (x == extreme(x, axis, keepdims=True)) | (x != x), x)
        first = graph.op("ArgMax", graph.cast(hits, np.float32), axis=axis, keepdims=0)
        return graph.cast(first, _dtype(equation))

    return find


def _dot(graph: Graph, equation: Any, left: Any, right: Any) -> str:
    summed, batch = equation.params["dimension_numbers"]
    ours = list(string.ascii_lowercase[: len(left.shape)])
    theirs = list(string.ascii_uppercase[: len(right.shape)])
    for mine, other in zip((*summed[0], *batch[0]), (*summed[1], *batch[1]), strict=True):
        theirs[other] = ours[mine]
    free = [letter for letter in ours + theirs if (ours + theirs).count(letter) == 1]
    kept = "".join([ours[axis] for axis in batch[0]] + free)
    attributes: dict[str, str]
    if not ours or not theirs:
        kind, attributes = "Mul", {}
    elif not batch[0] and theirs == [ours[-1], "B"]:
        kind, attributes = "MatMul", {}
    else:
        kind, attributes = "Einsum", {"equation": f"{''.join(ours)},{''.join(theirs)}->{kept}"}
    dtype = _dtype(equation)
    convert = functools.partial(lax.convert_element_type, new_dtype=dtype)
    operands = (graph.call(convert, x) for x in (left, right))
    numbers = (graph.cast(x, np.int64) if dtype.kind == "b" else x for x in operands)
    return graph.cast(graph.op(kind, *numbers, **attributes), dtype)


def _convolve(graph: Graph, equation: Any, x: Any, kernel: Any) -> str:
    params = equation.params
    if max(params["lhs_dilation"], default=1) > 1:
        raise unsupported("a transposed convolution")
    if params["batch_group_count"] > 1 or not params["padding"]:
        raise unsupported("a convolution with batch groups or with no spatial axis")
    inputs, weights, outputs = params["dimension_numbers"]
    x = graph.op("Transpose", x, perm=inputs)
    padding = np.array(params["padding"])
    if (padding < 0).any():
        x = pad(graph, x, [(0, 0), (0, 0), *padding.clip(max=0)], np.float32(0))
    result = graph.op(
        "Conv",
        x,
        graph.op("Transpose", kernel, perm=weights),
        strides=params["window_strides"],
        pads=padding.clip(0).T.ravel().tolist(),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    result = graph.op("Transpose", result, perm=np.argsort(outputs).tolist())
    return graph.cast(result, _dtype(equation))


RULES: dict[str, Rule] = {
    **INDEXING_RULES,
    **{name: _arithmetic(name.capitalize()) for name in "abs add sub mul neg".split()},
    **{name: _arithmetic(name.capitalize()) for name in "ceil floor exp log sin sqrt tanh".split()},
    **{name: _logic(name.capitalize()) for name in "and or xor not".split()},
    "add_any": _arithmetic("Add"),
    "argmax": _index_of(jnp.max),
    "argmin": _index_of(jnp.min),
    "clamp": _composed(composed.clamp),
    "conv_general_dilated": _by_type(floats=_without("float64", _convolve)),
    "convert_element_type": _convert,
    "cos": _without("float64", _arithmetic("Cos")),
    "div": _by_type(floats=_arithmetic("Div"), integers=_without("uint64", _divide_integers)),
    "dot_general": _dot,
    "eq": _direct("Equal"),
    "erf": _without("float64", _erf),
    "erf_inv": _without("float64", _real(composed.erf_inv)),
    "erfc": _without("float64", _real(composed.erfc)),
    "expm1": _real(composed.expm1),
    "ge": _comparison("GreaterOrEqual"),
    "gt": _comparison("Greater"),
    "integer_pow": lambda graph, equation, x: graph.call(
        functools.partial(composed.integer_pow, y=equation.params["y"]), x
    ),
    "is_finite": _composed(lambda x: abs(x) < jnp.inf),
    "le": _comparison("LessOrEqual"),
    "log1p": _real(composed.log1p),
    "logistic": _real(lambda x: 1 / (1 + jnp.exp(-x))),  # onnxruntime's Sigmoid loses the tail
    "lt": _comparison("Less"),
    "max": _extreme("Max", jnp.greater),
    "min": _extreme("Min", jnp.less),
    "ne": _composed(lambda a, b: ~(a == b)),
    "pow": _by_type(floats=_arithmetic("Pow")),
    "reduce_and": _fold(lax.bitwise_and),
    "reduce_max": _fold(lax.max),
    "reduce_min": _fold(lax.min),
    "reduce_or": _fold(lax.bitwise_or),
    "reduce_sum": _by_type(floats=_sum_floats, integers=_fold(lax.add)),
    "rem": _by_type(
        floats=_direct("Mod", fmod=1), integers=_composed(lambda a, b: a - lax.div(a, b) * b)
    ),
    "round": _round,
    "rsqrt": _real(lambda x: 1 / jnp.sqrt(x)),
    "select_n": _select,
    "sign": _composed(composed.sign),
    "square": _composed(lambda x: x * x),
}
