"""Each ONNX rule gives what JAX gives, on awkward values too, or refuses by name."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from jax import lax

from upside import UsageError
from upside.exporting.graph import Graph
from upside.exporting.rules import RULES
from upside.maths.distributions import normal_noise

X = np.random.default_rng(0).uniform(1e-6, 1 - 1e-6, (2, 4, 6)).astype(np.float32)
INDICES = np.array([[0, 1, 3], [-1, -4, -5], [4, 6, 100]], np.int32)
SIZES = [1e-30, 1e-9, 3e-5, 0.09, 0.3, 0.49999997, 0.5, 0.97, 0.99999, 1, 1.5, 2.1, 2.5, 6, 20]
SIZES += [127.9, 255.5, 300, 2**23 + 1, 2**31, 3e9, 2**63, 1e30, np.inf]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TYPES = ["bool", *INTEGERS, "float16", "float32", "float64"]
QUICK_TYPES = ("bool", "uint8", "int32", "float32")
TOLERANCES = {"float16": 4e-3, "float32": 5e-5, "float64": 1e-12}


def awkward(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [low, low + 1, -(2**31) - 1, -7, -2, -1, 0, 1, 2, 7, 2**24 + 1, 2**31, 2**32 + 1]
        values += [high // 2 + 1, high - 1, high]
        return np.array([value for value in values if low <= value <= high], dtype)
    with np.errstate(over="ignore"):
        return np.array([0, *SIZES, *np.negative(SIZES), np.nan]).astype(dtype)


def through_onnx(function, *arguments, x64=False):
    graph, feed = Graph(RULES), {f"x{i}": x for i, x in enumerate(arguments)}
    inputs = [graph.input(name, x.shape, x.dtype) for name, x in feed.items()]
    results, structure = jax.tree.flatten(graph.call(function, *inputs, x64=x64))
    for i, result in enumerate(results):
        graph.output(f"y{i}", result, result.dtype)
    onnx.checker.check_model(model := graph.model(""), full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return jax.tree.unflatten(structure, session.run(None, feed))


def assert_same_as_jax(functions, *arguments, x64=False):
    """The functions of a table share one graph and one compilation."""

    def every(*arguments):
        return {name: function(*arguments) for name, function in functions.items()}

    with jax.enable_x64(x64):
        expected = jax.tree.map(np.asarray, jax.jit(every)(*arguments))
    for name, found in through_onnx(every, *arguments, x64=x64).items():
        if tolerance := TOLERANCES.get(found.dtype.name):
            tiny = np.finfo(found.dtype).tiny  # XLA flushes what is smaller to zero
            np.testing.assert_allclose(found, expected[name], tolerance, tiny, err_msg=name)
            assert found.shape == expected[name].shape, name
        else:
            np.testing.assert_array_equal(found, expected[name], err_msg=name, strict=True)


def named(names, module=lax):
    return {name: getattr(module, name) for name in names.split()}


def unary(functions):
    return {name: lambda a, b, f=f: f(a) for name, f in functions.items()}


def reductions(names):
    """Reduce each pair of values, in rows long enough for a runtime's vector code."""
    return {
        f"reduce {name} {axis}": lambda a, b, f=f, axis=axis: f(jnp.stack([a, b] * 9, axis), axis)
        for name, f in named(names, jnp).items()
        for axis in (0, 2)
    }


def elementwise(dtype):
    """Return the operations that can be exported for a type, as functions of two arrays."""
    table = named("eq ne") | {"where": lambda a, b: jnp.where(a == a.T, b, a)}
    table |= unary({to: lambda a, to=to: a.astype(to) for to in TYPES})
    if dtype != "uint64":
        table |= named("lt le gt ge max min") | reductions("argmax argmin max min")
        table["clamp"] = lambda a, b: lax.clamp(a, b, a[::-1])
    if "float" not in dtype:
        table |= named("bitwise_and bitwise_or bitwise_xor") | unary(named("bitwise_not"))
        table["reduce bits"] = lambda a, b: lax.reduce_or(a[3:6], (0,)) ^ lax.reduce_and(b, (1,))
        table["dot"] = lambda a, b: a @ b
    if dtype == "bool":
        return table | reductions("any all sum")
    table |= named("add sub mul") | unary(named("neg square") | named("abs", jnp))
    table |= {f"power {y}": lambda a, b, y=y: lax.integer_pow(a, y) for y in (0, 1, 3)}
    if dtype != "uint64":
        table |= named("div rem") | unary(named("sign"))
    if dtype in INTEGERS:
        table |= reductions("sum")
        return table | (named("floor_divide mod", jnp) if dtype != "uint64" else {})
    table |= unary(named("ceil floor exp expm1 log log1p logistic sqrt rsqrt tanh is_finite"))
    table |= unary({"round away": lax.round, "round to even": jnp.round})
    table |= {"pow": lax.pow, "power -1": lambda a, b: lax.integer_pow(a, -1)}
    return table | (unary(named("erf erfc erf_inv sin cos")) if dtype != "float64" else {})


@pytest.mark.parametrize(
    "dtype", [t if t in QUICK_TYPES else pytest.param(t, marks=pytest.mark.slow) for t in TYPES]
)
def test_arithmetic_logic_and_casts(dtype):
    pairs = np.meshgrid(awkward(dtype), awkward(dtype))
    assert_same_as_jax(elementwise(dtype), *pairs, x64=True)


def gather(mode):
    numbers = lax.GatherDimensionNumbers((0, 2), (1,), (2, 1))
    return lambda x, i: lax.gather(x, i[:, :2], numbers, (2, 1, 3), mode=mode)


INDEXING = {
    "rows": lambda x, i: x[0][i],
    "rows, filled with NaN": lambda x, i: jnp.take(x[0], i, axis=0),
    "rows, filled with a value": lambda x, i: x[0].at[i].get(mode="fill", fill_value=7),
    "rows, wrapped": lambda x, i: jnp.take(x[0], i, axis=0, mode="wrap"),
    "integers, filled": lambda x, i: jnp.take((9 * x[0]).astype(np.uint8), i),
    "an embedding": lambda x, i: jnp.asarray(X[0])[i],
    "columns": lambda x, i: x[:, :, i],
    "points": lambda x, i: x[1][i, i.T],
    "along an axis": lambda x, i: jnp.take_along_axis(x[0, :3], i, 1),
    "rows, batched last": lambda x, i: lax.gather(
        x[0], i[:, :1], lax.GatherDimensionNumbers((0,), (0,), (0,)), (1, 6), mode="clip"
    ),
    "windows, clipped": gather("clip"),
    "windows, filled": gather("fill"),
    "one row": lambda x, i: x[0][i[2, 0]],
    "a window": lambda x, i: lax.dynamic_slice(x, (i[1, 0], i[0, 1], i[2, 1]), (1, 2, 3)),
    "windows under vmap": lambda x, i: jax.vmap(lambda row, j: lax.dynamic_slice(row, j[:1], (2,)))(
        x[0, :3], i
    ),
}


def test_indices_that_depend_on_the_input():
    assert_same_as_jax(INDEXING, X, INDICES)


@pytest.mark.slow
def test_constant_indices():
    table = {name: lambda x, f=f: f(x, jnp.asarray(INDICES)) for name, f in INDEXING.items()}
    assert_same_as_jax(table, X)


def test_moving_entries():
    table = {
        "reverse and stride": lambda x: x[:, ::-1, ::2],
        "set": lambda x: x.at[0, 1].set(x[1, 2]),
        "set, dropping": lambda x: x[0].at[np.array([1, 9])].set(x[1, :2]),
        "update, clamped": lambda x: lax.dynamic_update_slice(x, x[:1, :2, :2], (5, 1, 5)),
        "reshape in another order": lambda x: lax.reshape(x, (8, 6), (2, 0, 1)),
        "pad": lambda x: jnp.pad(x, ((0, 1), (2, 0), (1, 1)), constant_values=3),
        "pad flags": lambda x: jnp.pad(x > 0.5, 1),
        "crop": lambda x: lax.pad(x, x[0, 0, 0], ((-3, 4, 0), (-1, 0, 0), (1, -2, 1))),
        "split and join": lambda x: jnp.concatenate(jnp.split(x, [0, 1], 1)[::-1], 1),
        "stack": lambda x: jnp.stack(jnp.unstack(x), -1),
        "tile": lambda x: jnp.tile(x[0], (2, 1, 2)),
        "a scalar": lambda x: lax.stop_gradient(x.sum()).T.copy().reshape(1).squeeze(),
        "reduce two axes": lambda x: x.max((0, 2)) + x.min(),
        "a switch": lambda x: lax.select_n((3 * x).astype(int), x, -x, 2 * x),
    }
    assert_same_as_jax(table, X)


def test_layers():
    def convolution(x, **options):
        return lax.conv_general_dilated(x[None], X[:, :2, :3].reshape(2, 1, 2, 3), **options)

    table = {
        "noise": normal_noise,
        "activations": lambda x: jax.nn.gelu(x) + jax.nn.elu(x - 0.5) + jax.nn.softplus(x),
        "exact gelu": lambda x: jax.nn.gelu(-6 * x, approximate=False),
        "masked softmax": lambda x: jax.nn.softmax(jnp.where(x > 0.5, x, -jnp.inf)),
        "normalisation": lambda x: eqx.nn.LayerNorm(x.shape)(x),
        "batched product": lambda x: jnp.einsum("abc,adc->dab", x, x),
        "outer product": lambda x: jnp.tensordot(x[0, 0], x[1], 0),
        "product with a scalar": lambda x: lax.dot_general(x.sum(), x, (((), ()), ((), ()))),
        "inner product": lambda x: x[0, 0] @ x[1, 1],
        "widening product": lambda x: jnp.dot(
            *[(99 * x[0, 0]).astype(np.int8)] * 2, preferred_element_type=np.float32
        ),
        "integer exponent": lambda x: (x - 2) ** (4 * x).astype(int),
        "convolution": lambda x: convolution(
            x, window_strides=(1, 2), padding=((1, 0), (-1, 2)), feature_group_count=2
        ),
        "loop": lambda x: lax.fori_loop(0, jnp.array(3) + 0, lambda i, y: y * x[0, i], x[1, 0]),
    }
    assert_same_as_jax(table, X)


@pytest.mark.slow
def test_random_numbers_from_a_constant_key():
    assert_same_as_jax({"features": lambda x: x * jax.random.normal(jax.random.key(0), (6,))}, X)


REFUSALS = {
    "operation sort": lax.sort,
    "operation scan": lambda x: lax.scan(lambda total, row: (total + row, total), x[0], x),
    "operation shift_left": lambda x: x.astype(int) << 1,
    "operation lt on uint64": lambda x: x.astype(np.uint64) < 3,
    "operation erf on float64": lambda x: lax.erf(x.astype(float)),
    "operation conv_general_dilated on int32": lambda x: lax.conv(
        *[x.astype(np.int32)] * 2, (1,), "VALID"
    ),
    "scatter with indices that depend": lambda x: x.at[x.argmax()].set(0),
    "scatter with a function": lambda x: x.at[0].apply(jnp.sin),
    "a transposed convolution": lambda x: lax.conv_transpose(x, x.mT, (2,), "SAME"),
    "a loop whose length depends": lambda x: lax.while_loop(lambda y: y.sum() < 9, jnp.exp, x),
    "type bfloat16": lambda x: x.astype(jnp.bfloat16),
}


@pytest.mark.parametrize("named", REFUSALS)
def test_what_cannot_be_exported_is_named(named):
    with pytest.raises(UsageError, match=named):
        through_onnx(REFUSALS[named], X, x64=True)
