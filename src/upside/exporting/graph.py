"""An ONNX graph that is built by tracing JAX functions, so that each network is defined once.

Whatever depends on constants alone is computed while tracing, which also unrolls loops. Inside
the graph every integer is an int64, since runtimes support little else.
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
_MOST_TURNS = 10_000  # of a loop


@dataclass(frozen=True)
class Value:
    """A result that depends on the graph's inputs."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype


def onnx_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def inner_type(dtype: Any) -> np.dtype:
    return np.dtype(np.int64 if np.dtype(dtype).kind in "iu" else dtype)


def unsupported(what: str) -> UsageError:
    return UsageError(f"the network uses {what}, which cannot be written to ONNX")


class Graph:
    def __init__(self, rules: dict[str, Callable[..., Any]]) -> None:
        self._rules, self._numbers = rules, itertools.count()
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def input(self, name: str, shape: tuple[int, ...], dtype: Any) -> Value:
        self._inputs.append(helper.make_tensor_value_info(name, onnx_type(dtype), shape))
        return Value(self.op("Cast", name, to=onnx_type(inner_type(dtype))), shape, np.dtype(dtype))

    def output(self, name: str, value: Value | np.ndarray, dtype: Any) -> None:
        self._nodes.append(
            helper.make_node("Cast", [self.name(value)], [name], to=onnx_type(dtype))
        )
        self._outputs.append(helper.make_tensor_value_info(name, onnx_type(dtype), value.shape))

    def name(self, operand: Any) -> str:
        """Return the name of a value, or make a constant and return that one's."""
        if isinstance(operand, str | Value):
            return operand if isinstance(operand, str) else operand.name
        array = np.asarray(operand)
        array = array.astype(
            np.int64 if isinstance(operand, tuple | list) else inner_type(array.dtype)
        )
        self._constants.append(numpy_helper.from_array(array, f"/c{next(self._numbers)}"))
        return self._constants[-1].name

    def op(self, kind: str, *operands: Any, **attributes: Any) -> str:
        name = f"/v{next(self._numbers)}"
        self._nodes.append(
            helper.make_node(kind, list(map(self.name, operands)), [name], **attributes)
        )
        return name

    def call(self, function: Callable[..., Any], *arguments: Any, wide: bool = False) -> Any:
        """Apply a JAX function to trees of values and constants. `wide` allows 64-bit numbers."""
        with jax.enable_x64(wide):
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

    def _run(self, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        program = closed.jaxpr
        known = dict(
            zip([*program.constvars, *program.invars], [*closed.consts, *arguments], strict=True)
        )

        def read(variable: Any) -> Any:
            value = variable.val if isinstance(variable, Literal) else known[variable]
            return value if isinstance(value, Value) else np.asarray(value, variable.aval.dtype)

        for equation in program.eqns:
            results = self._apply(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, program.outvars))

    def _apply(self, equation: Any, operands: list[Any]) -> list[Any]:
        name, settings = equation.primitive.name, equation.params
        kinds = [variable.aval for variable in equation.outvars]
        if not any(kind.size for kind in kinds):
            return [np.zeros(kind.shape, kind.dtype) for kind in kinds]
        if name in _CALLS:
            return self._run(
                next(settings[k] for k in ("jaxpr", "call_jaxpr", "call") if k in settings),
                operands,
            )
        if name == "while":
            return self._unroll(operands, **settings)
        if not any(isinstance(operand, Value) for operand in operands):
            return evaluate(equation, operands)
        if name not in self._rules:
            raise unsupported(f"the JAX operation {name}")
        results = self._rules[name](self, equation, *operands)
        return [
            Value(self.name(result), kind.shape, kind.dtype)
            if isinstance(result, str | Value)
            else result
            for result, kind in zip(
                results if isinstance(results, list) else [results], kinds, strict=True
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
        for_test, rest = operands[:cond_nconsts], operands[cond_nconsts:]
        for_body, carry = rest[:body_nconsts], rest[body_nconsts:]
        for _ in range(_MOST_TURNS):
            (going,) = self._run(cond_jaxpr, for_test + carry)
            if isinstance(going, Value):
                break
            if not going:
                return carry
            carry = self._run(body_jaxpr, for_body + carry)
        raise unsupported("a loop whose length depends on the observation")


def evaluate(equation: Any, operands: Sequence[Any]) -> list[np.ndarray]:
    """Carry out one operation on constants."""
    results = equation.primitive.bind(*operands, **equation.params)
    return list(map(np.asarray, results if equation.primitive.multiple_results else [results]))
