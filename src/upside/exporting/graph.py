"""An ONNX graph that is built by tracing JAX functions, so that each network is defined once.

Whatever depends on constants alone is computed while tracing, which also unrolls loops. Inside the
graph every integer is held in an int64 and a float16 in a float32, since runtimes support little
else.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from onnx import helper, numpy_helper

from upside.core.errors import UsageError

_OPSET, _IR_VERSION = 18, 9
_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call")
_MAX_ITERATIONS = 10_000  # of an unrolled loop
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_HELD_AS = {
    "bool": "bool",
    "float16": "float32",
    "float32": "float32",
    "float64": "float64",
    **dict.fromkeys(_INTEGERS, "int64"),
}

Rule = Callable[..., Any]  # takes the graph, an equation and its operands


@dataclass(frozen=True)
class Value:
    """A result that depends on the graph's inputs. `dtype` is the one that it has in JAX."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype


def unsupported(what: str) -> UsageError:
    return UsageError(f"the network uses {what}, which cannot be exported to ONNX")


def _onnx_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _held_as(dtype: Any) -> np.dtype:
    if dtype.name not in _HELD_AS:
        raise unsupported(f"the type {dtype.name}")
    return np.dtype(_HELD_AS[dtype.name])


def _constant(value: Any, dtype: Any) -> Any:
    is_key = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    return value if is_key else np.asarray(value, dtype)


class Graph:
    def __init__(self, rules: dict[str, Rule]) -> None:
        self._rules, self._numbers = rules, itertools.count()
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def input(self, name: str, shape: tuple[int, ...], dtype: Any) -> Value:
        dtype = np.dtype(dtype)
        held = self.op("Cast", name, to=_onnx_type(_held_as(dtype)))
        self._inputs.append(helper.make_tensor_value_info(name, _onnx_type(dtype), shape))
        return Value(held, shape, dtype)

    def output(self, name: str, value: Value | np.ndarray, dtype: Any) -> None:
        to = _onnx_type(dtype)
        self._nodes.append(helper.make_node("Cast", [self._name(value)], [name], to=to))
        self._outputs.append(helper.make_tensor_value_info(name, to, value.shape))

    def op(self, kind: str, *operands: Any, **attributes: Any) -> str:
        """Add a node, and return the name of its result. A tuple is a constant of integers."""
        name = f"/v{next(self._numbers)}"
        inputs = list(map(self._name, operands))
        # onnxruntime 1.21 names fused nodes after their parts, and refuses two of one name.
        self._nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def cast(self, operand: Any, dtype: Any) -> str:
        """Round or wrap around to a type, and hold the result as the graph holds that type."""
        dtype = np.dtype(dtype)
        held, result = _held_as(dtype), self.op("Cast", operand, to=_onnx_type(dtype))
        return result if held == dtype else self.op("Cast", result, to=_onnx_type(held))

    def exact(self, value: Value) -> str:
        """Give a value its own type. A large uint64 is negative while it is held in an int64."""
        return self.op("Cast", value, to=_onnx_type(value.dtype))

    def call(self, function: Callable[..., Any], *arguments: Any, x64: bool = True) -> Any:
        """Apply a JAX function to trees of values and constants."""
        with jax.enable_x64(x64):
            shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
            traced, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
            flat = self._run(traced, jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(results), flat)

    def model(self, description: str) -> Any:
        graph = helper.make_graph(
            self._nodes, "agent", self._inputs, self._outputs, self._constants
        )
        return helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
            producer_name="upside",
            doc_string=description,
        )

    def _name(self, operand: Any) -> str:
        """Return the name of a value, or make a constant and return that one's."""
        if isinstance(operand, str | Value):
            return operand if isinstance(operand, str) else operand.name
        array = np.array(operand, np.int64) if isinstance(operand, tuple) else operand
        dtype, name = _held_as(array.dtype), f"/c{next(self._numbers)}"
        array = np.asarray(array).astype(dtype)
        if array.size > 64 and array.tobytes() == array.flat[0].tobytes() * array.size:
            return self.op("Expand", array.flat[0], array.shape)  # keeps the file small
        self._constants.append(numpy_helper.from_array(array, name))
        return name

    def _run(self, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        program = closed.jaxpr
        known = dict(
            zip([*program.constvars, *program.invars], [*closed.consts, *arguments], strict=True)
        )

        def read(variable: Any) -> Any:
            value = variable.val if isinstance(variable, Literal) else known[variable]
            return value if isinstance(value, Value) else _constant(value, variable.aval.dtype)

        for equation in program.eqns:
            results = self._apply(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, program.outvars))

    def _apply(self, equation: Any, operands: list[Any]) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        types = [variable.aval for variable in equation.outvars]
        if not any(each.size for each in types):
            return [np.zeros(each.shape, each.dtype) for each in types]
        if name in _CALLS:
            inner = next(params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params)
            return self._run(inner, operands)
        if name == "while":
            return self._unroll(operands, **params)
        if not any(isinstance(operand, Value) for operand in operands):
            return evaluate(equation, operands)
        if name not in self._rules:
            raise unsupported(f"the JAX operation {name}")
        results = self._rules[name](self, equation, *operands)
        return [
            Value(self._name(result), each.shape, each.dtype)
            if isinstance(result, str | Value)
            else result
            for result, each in zip(
                results if isinstance(results, list) else [results], types, strict=True
            )
        ]

    def _unroll(
        self,
        operands: list[Any],
        cond_jaxpr: Any,
        body_jaxpr: Any,
        cond_nconsts: int,
        body_nconsts: int,
    ) -> list[Any]:
        for_cond, rest = operands[:cond_nconsts], operands[cond_nconsts:]
        for_body, carry = rest[:body_nconsts], rest[body_nconsts:]
        for _ in range(_MAX_ITERATIONS):
            (going,) = self._run(cond_jaxpr, for_cond + carry)
            if isinstance(going, Value) or going.ndim:
                raise unsupported("a loop whose length depends on its input")
            if not going:
                return carry
            carry = self._run(body_jaxpr, for_body + carry)
        raise unsupported(f"a loop of more than {_MAX_ITERATIONS:,} iterations")


def evaluate(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """Carry out one operation on constants."""
    results = equation.primitive.bind(*operands, **equation.params)
    results = results if equation.primitive.multiple_results else [results]
    return [_constant(result, result.dtype) for result in results]
