"""How each JAX operation is written in ONNX. A rule takes graph, equation and operands."""

from __future__ import annotations

import math
import string
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from upside.exporting.graph import Graph, Value, evaluate, inner_type, onnx_type, unsupported

Rule = Callable[..., Any]
_SAME_NAME = (
    "abs add ceil cos div erf exp floor log max min mul neg pow round sign sin sqrt sub tanh"
)
_RENAMED = {
    "add_any": "Add",
    "copy": "Identity",
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "logistic": "Sigmoid",
    "lt": "Less",
    "stop_gradient": "Identity",
    "and": "And",
    "not": "Not",
    "or": "Or",
}


def _erf_inv(y: Any) -> Any:
    """Winitzki's approximation, then two of Newton's steps."""
    log = jnp.log(1 - y * y)
    middle = 2 / (math.pi * 0.147) + log / 2
    x = jnp.sign(y) * jnp.sqrt(jnp.maximum(jnp.sqrt(middle**2 - log / 0.147) - middle, 0))
    for _ in range(2):
        step = (jax.lax.erf(x) - y) * jnp.exp(x * x) * (math.sqrt(math.pi) / 2)
        x -= jnp.where(abs(y) < 0.9999, step, 0)  # further out, rounding swamps the difference
    return x


_COMPOSED: dict[str, Callable[..., Any]] = {
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "erf_inv": _erf_inv,
    "erfc": lambda x: 1 - jax.lax.erf(x),
    "expm1": lambda x: jnp.exp(x) - 1,
    "is_finite": lambda x: abs(x) < jnp.inf,
    "log1p": lambda x: jnp.log(1 + x),
    "ne": lambda a, b: ~(a == b),
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "square": lambda x: x * x,
}


def _direct(kind: str) -> Rule:
    return lambda graph, equation, *operands: graph.op(kind, *operands)


def _composed(function: Callable[..., Any]) -> Rule:
    return lambda graph, equation, *xs: graph.call(function, *xs, wide=xs[0].dtype.itemsize == 8)


def _shape(equation: Any) -> tuple[int, ...]:
    return equation.outvars[0].aval.shape


def _cast(graph: Graph, x: Any, dtype: Any) -> str:
    return graph.op("Cast", x, to=onnx_type(inner_type(dtype)))


def _reshape(graph: Graph, x: Any, shape: Any) -> str:
    return graph.op("Reshape", x, tuple(shape))


def _reduction(kind: str) -> Rule:
    def reduce(graph: Graph, equation: Any, x: Value) -> Any:
        if not equation.params["axes"]:
            return x
        numbers = _cast(graph, x, np.float32) if x.dtype == bool else x
        return _cast(
            graph, graph.op(kind, numbers, tuple(equation.params["axes"]), keepdims=0), x.dtype
        )

    return reduce


def _place_of(kind: str) -> Rule:
    return lambda graph, equation, x: graph.op(
        kind, _cast(graph, x, np.float32), axis=equation.params["axes"][0], keepdims=0
    )


def _broadcast(graph: Graph, equation: Any, x: Value) -> str:
    sizes = dict(zip(equation.params["broadcast_dimensions"], x.shape, strict=True))
    aligned = [sizes.get(axis, 1) for axis in range(len(_shape(equation)))]
    return graph.op("Expand", _reshape(graph, x, aligned), _shape(equation))


def _select(graph: Graph, equation: Any, which: Any, *cases: Any) -> Any:
    if not isinstance(which, Value) and (which == which.flat[0]).all():
        return cases[int(which.flat[0])]
    if which.dtype != bool:
        raise unsupported("a switch between more than two values")
    dtype = cases[0].dtype
    no, yes = (_cast(graph, case, int) if dtype.kind == "b" else case for case in cases)
    return _cast(graph, graph.op("Where", which, yes, no), dtype)


def _slice(graph: Graph, equation: Any, x: Value) -> str:
    starts, ends, strides = (
        equation.params[k] for k in ("start_indices", "limit_indices", "strides")
    )
    axes = tuple(range(len(starts)))
    return graph.op("Slice", x, tuple(starts), tuple(ends), axes, tuple(strides or [1] * len(axes)))


def _dot(graph: Graph, equation: Any, left: Any, right: Any) -> str:
    summed, batch = equation.params["dimension_numbers"]
    if not batch[0] and (tuple(summed[0]), tuple(summed[1]), len(right.shape)) == (
        (len(left.shape) - 1,),
        (0,),
        2,
    ):
        return graph.op("MatMul", left, right)
    ours = list(string.ascii_lowercase[: len(left.shape)])
    theirs = list(string.ascii_lowercase[::-1][: len(right.shape)])
    for mine, other in zip((*summed[0], *batch[0]), (*summed[1], *batch[1]), strict=True):
        theirs[other] = ours[mine]
    result = [ours[axis] for axis in batch[0]] + [
        x for x in ours + theirs if (ours + theirs).count(x) == 1
    ]
    return graph.op(
        "Einsum", left, right, equation=f"{''.join(ours)},{''.join(theirs)}->{''.join(result)}"
    )


def _rearranged(sources: int) -> Rule:
    """Make the rule of an operation that only moves the entries of its first few operands.

    With constant indices, applying it to the entries' numbers shows where each one goes.
    """

    def rearrange(graph: Graph, equation: Any, *operands: Any) -> Any:
        moved = [0, 2] if equation.primitive.name == "scatter" else range(sources)
        varying = any(isinstance(x, Value) for i, x in enumerate(operands) if i not in moved)
        if varying or (_takes_rows(equation, operands[0]) and _within(*operands[:2])):
            return _look_up(graph, equation, *operands)
        numbered, flat, start = list(operands), [], 0
        for i in (i for i in moved if i < len(operands)):
            size = math.prod(operands[i].shape)
            numbered[i] = np.arange(start, start + size, dtype=np.int32).reshape(operands[i].shape)
            flat += [_reshape(graph, operands[i], [size])] if size else []
            start += size
        if "fill_value" in equation.params:
            equation = equation.replace(params=equation.params | {"fill_value": 0})
        entries = graph.op("Concat", *flat, axis=0)
        return [graph.op("Gather", entries, places) for places in evaluate(equation, numbered)]

    return rearrange


def _takes_rows(equation: Any, table: Any) -> bool:
    name, numbers = equation.primitive.name, equation.params.get("dimension_numbers")
    by_rows = name == "dynamic_slice" or (
        name == "gather" and numbers.start_index_map == numbers.collapsed_slice_dims == (0,)
    )
    return by_rows and tuple(equation.params["slice_sizes"]) == (1, *table.shape[1:])


def _within(table: Any, index: Any) -> bool:
    return bool(np.all((np.asarray(index) >= 0) & (np.asarray(index) < table.shape[0])))


def _look_up(graph: Graph, equation: Any, table: Any, index: Any, *others: Any) -> str:
    """Take whole rows of a table, as an embedding does."""
    if not _takes_rows(equation, table):
        raise unsupported(f"{equation.primitive.name} with indices that depend on the observation")
    return _reshape(graph, graph.op("Gather", table, index), _shape(equation))


def _pad(graph: Graph, equation: Any, x: Any, value: Any) -> Any:
    before, after, between = zip(*equation.params["padding_config"], strict=True)
    if any(between):
        return _rearranged(2)(graph, equation, x, value)
    return graph.op("Pad", x, (*before, *after), value)


def _convolve(graph: Graph, equation: Any, x: Any, kernel: Any) -> str:
    settings = equation.params
    if max(settings["lhs_dilation"]) > 1 or settings["batch_group_count"] > 1:
        raise unsupported("a transposed convolution")
    inputs, weights, outputs = settings["dimension_numbers"]
    before, after = zip(*settings["padding"], strict=True)
    result = graph.op(
        "Conv",
        graph.op("Transpose", x, perm=inputs),
        graph.op("Transpose", kernel, perm=weights),
        strides=settings["window_strides"],
        pads=[*before, *after],
        dilations=settings["rhs_dilation"],
        group=settings["feature_group_count"],
    )
    return graph.op("Transpose", result, perm=np.argsort(outputs).tolist())


RULES: dict[str, Rule] = {
    **{name: _direct(name.capitalize()) for name in _SAME_NAME.split()},
    **{name: _direct(kind) for name, kind in _RENAMED.items()},
    **{name: _composed(function) for name, function in _COMPOSED.items()},
    **dict.fromkeys(("dynamic_slice", "gather", "rev", "split", "tile", "unstack"), _rearranged(1)),
    **dict.fromkeys(("dynamic_update_slice", "scatter"), _rearranged(2)),
    **dict.fromkeys(("reshape", "squeeze"), lambda graph, eq, x: _reshape(graph, x, _shape(eq))),
    "argmax": _place_of("ArgMax"),
    "argmin": _place_of("ArgMin"),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda graph, eq, *xs: graph.op(
        "Concat", *(x for x in xs if math.prod(x.shape)), axis=eq.params["dimension"]
    ),
    "conv_general_dilated": _convolve,
    "convert_element_type": lambda graph, eq, x: _cast(graph, x, eq.params["new_dtype"]),
    "dot_general": _dot,
    "integer_pow": lambda graph, eq, x: graph.op("Pow", x, np.array(eq.params["y"], x.dtype)),
    "pad": _pad,
    "reduce_and": _reduction("ReduceMin"),
    "reduce_max": _reduction("ReduceMax"),
    "reduce_min": _reduction("ReduceMin"),
    "reduce_or": _reduction("ReduceMax"),
    "reduce_sum": _reduction("ReduceSum"),
    "select_n": _select,
    "slice": _slice,
    "stack": lambda graph, eq, *xs: graph.op(
        "Concat",
        *(graph.op("Unsqueeze", x, (eq.params["axis"],)) for x in xs),
        axis=eq.params["axis"],
    ),
    "transpose": lambda graph, eq, x: graph.op("Transpose", x, perm=eq.params["permutation"]),
}
