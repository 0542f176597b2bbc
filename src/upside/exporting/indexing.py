"""The rules of the JAX operations that only move entries about."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from upside.exporting.graph import Graph, Rule, Value, evaluate, unsupported


def _shape(equation: Any) -> tuple[int, ...]:
    return equation.outvars[0].aval.shape


def _reshaped(graph: Graph, x: Any, shape: Sequence[int]) -> str:
    return graph.op("Reshape", x, tuple(shape))


def _transposed(graph: Graph, x: Any, order: Sequence[int] | None) -> Any:
    if order is None or list(order) == sorted(order):
        return x
    return graph.op("Transpose", x, perm=list(map(int, order)))


def _numbered(like: Any, start: int = 0) -> np.ndarray:
    return np.arange(start, start + math.prod(like.shape), dtype=np.int32).reshape(like.shape)


def _reshape(graph: Graph, equation: Any, x: Value) -> str:
    return _reshaped(graph, _transposed(graph, x, equation.params["dimensions"]), _shape(equation))


def _broadcast(graph: Graph, equation: Any, x: Value) -> str:
    axes = equation.params["broadcast_dimensions"]
    sizes = dict(zip(axes, x.shape, strict=True))
    aligned = [sizes.get(axis, 1) for axis in range(len(_shape(equation)))]
    ordered = _transposed(graph, x, np.argsort(axes).tolist())
    return graph.op("Expand", _reshaped(graph, ordered, aligned), _shape(equation))


def _slice(graph: Graph, equation: Any, x: Value) -> Any:
    params, axes = equation.params, tuple(range(len(x.shape)))
    starts, ends = tuple(params["start_indices"]), tuple(params["limit_indices"])
    strides = tuple(params["strides"] or [1] * len(axes))
    return graph.op("Slice", x, starts, ends, axes, strides) if axes else x


def _concatenate(graph: Graph, equation: Any, *parts: Any) -> str:
    filled = (part for part in parts if math.prod(part.shape))
    return graph.op("Concat", *filled, axis=equation.params["dimension"])


def _stack(graph: Graph, equation: Any, *parts: Any) -> str:
    axis = equation.params["axis"]
    return graph.op("Concat", *(graph.op("Unsqueeze", part, (axis,)) for part in parts), axis=axis)


def _rearrange(graph: Graph, equation: Any, *operands: Any) -> list[str]:
    """Apply an operation to the numbers of its operands' entries, to see where each one goes."""
    name, count = equation.primitive.name, len(operands)
    moved = {"scatter": (0, 2), "dynamic_update_slice": (0, 1)}.get(name, range(count))
    if any(isinstance(operands[i], Value) for i in range(count) if i not in moved):
        raise unsupported(f"the JAX operation {name} with indices that depend on the observation")
    if equation.params.get("update_jaxpr") is not None:
        raise unsupported(f"the JAX operation {name} with a function to apply")
    numbered, flat, start = list(operands), [], 0
    for i in moved:
        numbered[i] = _numbered(operands[i], start)
        if size := numbered[i].size:
            flat.append(_reshaped(graph, operands[i], [size]))
            start += size
    entries = graph.op("Concat", *flat, axis=0)
    return [graph.op("Gather", entries, places) for places in evaluate(equation, numbered)]


def pad(graph: Graph, x: Any, widths: Sequence[Sequence[int]], value: Any) -> str:
    return graph.op("Pad", x, tuple(np.transpose(widths).ravel()), value)


def _pad(graph: Graph, equation: Any, x: Any, value: Any) -> Any:
    config = np.array(equation.params["padding_config"]).reshape(-1, 3)
    if x.shape and math.prod(x.shape) and (config >= 0).all() and not config[:, 2].any():
        return pad(graph, x, config[:, :2].tolist(), value)
    return _rearrange(graph, equation, x, value)


def _take(graph: Graph, equation: Any, table: Any, places: Any) -> Value:
    taken = graph.op("Gather", _reshaped(graph, table, [-1]), places)
    return Value(taken, _shape(equation), table.dtype)


def _strides(shape: tuple[int, ...]) -> np.ndarray:
    return np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)


def _clamped(graph: Graph, starts: Any, last: np.ndarray) -> Any:
    """JAX moves a window that would stick out back inside."""
    return graph.call(lambda starts: starts.astype(np.int64).clip(0, last), starts)


def _dynamic_slice(graph: Graph, equation: Any, table: Any, *starts: Any) -> Value:
    sizes, strides = equation.params["slice_sizes"], _strides(table.shape)
    stacked = graph.call(lambda *starts: jnp.array(starts, np.int64), *starts)
    inside = _clamped(graph, stacked, np.subtract(table.shape, sizes))
    window = _numbered(table)[tuple(map(slice, sizes))]
    places = graph.call(lambda inside: window + (inside * strides).sum(), inside)
    return _take(graph, equation, table, places)


def _gather(graph: Graph, equation: Any, table: Any, indices: Any) -> Any:
    params, shape = equation.params, _shape(equation)
    numbers, sizes = params["dimension_numbers"], tuple(params["slice_sizes"])
    axes = list(numbers.start_index_map)
    batch_axes = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims]
    inside = _clamped(graph, indices, np.subtract(table.shape, sizes)[axes])

    def spread(for_each_window: Any) -> Any:
        return lax.broadcast_in_dim(for_each_window, shape, batch_axes)

    whole_rows = axes == [0] and sizes == (1, *table.shape[1:])
    batch_first = batch_axes == list(range(len(batch_axes)))
    if whole_rows and batch_first and not numbers.operand_batching_dims:
        # This needs no index for each entry, which would make a resized image's file large.
        rows = graph.op("Gather", table, inside)
        taken = Value(_reshaped(graph, rows, shape), shape, table.dtype)
    else:
        at_origin = equation.replace(params=params | {"fill_value": 0})
        (windows,) = evaluate(at_origin, [_numbered(table), np.zeros(indices.shape, np.int32)])
        strides = _strides(table.shape)[axes]
        places = graph.call(lambda inside: windows + spread((inside * strides).sum(-1)), inside)
        taken = _take(graph, equation, table, places)
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return taken
    fill = np.array(params["fill_value"], table.dtype)
    return graph.call(
        lambda given, inside, taken: jnp.where(spread((given == inside).all(-1)), taken, fill),
        indices,
        inside,
        taken,
    )


INDEXING_RULES: dict[str, Rule] = {
    **dict.fromkeys("dynamic_update_slice rev scatter split tile unstack".split(), _rearrange),
    **dict.fromkeys(("copy", "stop_gradient"), lambda graph, equation, x: x),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "pad": _pad,
    "reshape": _reshape,
    "slice": _slice,
    "squeeze": lambda graph, equation, x: _reshaped(graph, x, _shape(equation)),
    "stack": _stack,
    "transpose": lambda graph, equation, x: _transposed(graph, x, equation.params["permutation"]),
}
