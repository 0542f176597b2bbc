"""Dense and convolutional layers. All accept any leading batch axes."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from upside.core.errors import UsageError
from upside.core.stored import stored
from upside.maths.distributions import normal_noise
from upside.maths.noise import uniform_noise

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    # Layer normalisation keeps bootstrapped values from running away on states not yet seen.
    "norm_relu": lambda x: jax.nn.relu(jax.nn.standardize(x)),
    "rms_relu": lambda x: jax.nn.relu(x) * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6),
}


def replace[Module: eqx.Module](module: Module, **fields: Any) -> Module:
    """Return a copy of a module with other values in some of its fields."""
    changed = copy.copy(module)
    for name, value in fields.items():
        object.__setattr__(changed, name, value)
    return changed


def refilled[Tree](tree: Tree, source: Any) -> Tree:
    """Return a tree with the arrays of `source`. Its static fields stay its own."""
    if _architecture(tree) != _architecture(source):
        raise UsageError(
            "the run to start from has networks of another architecture. Keep settings such as "
            "net_arch and activation as they were in that run."
        )
    return jax.tree.unflatten(jax.tree.structure(tree), jax.tree.leaves(source))


def _architecture(tree: Any) -> tuple[list[str], list[tuple[int, ...]]]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, MLP))
    activations = [node.activation for node in nodes if isinstance(node, MLP)]
    return activations, [jnp.shape(array) for array in jax.tree.leaves(tree)]


class Initialiser:
    """Hands out starting weights from one key.

    Drawing them with `jax.random` would add a Threefry kernel for each shape to every start-up.
    """

    def __init__(self, key: PRNGKeyArray) -> None:
        self._seed = jax.random.bits(key) >> 1
        self._draws: Iterator[int] = itertools.count()

    def normal(self, *shape: int) -> Array:
        seed = self._seed + next(self._draws)
        uniform = uniform_noise(seed, jnp.zeros((), int), math.prod(shape))
        return normal_noise(uniform).reshape(shape)

    def key(self) -> PRNGKeyArray:
        return jax.random.key(self._seed + next(self._draws))


class Memoryless(eqx.Module):
    """A policy that carries nothing from one step to the next."""

    def initial_carry(self, noise: Array) -> Array:
        return jnp.zeros(0)


@stored("weight", "bias")
class Dense(eqx.Module):
    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, "outputs"]

    def __init__(self, inputs: int, outputs: int, draw: Initialiser, gain: float = 2**0.5) -> None:
        # The entries have the spread of an orthogonal matrix of this gain.
        self.weight = draw.normal(inputs, outputs) * (gain / math.sqrt(max(inputs, outputs)))
        self.bias = jnp.zeros(outputs)

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        if x.ndim == 1 == len(self.bias):
            # In a population this is one product for all the members, not a tiny one for each.
            return (x * self.weight[:, 0]) @ jnp.ones_like(self.weight) + self.bias
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) if x.ndim > 2 else x
        return (rows @ self.weight + self.bias).reshape(*x.shape[:-1], len(self.bias))


@stored("layers")
class MLP(eqx.Module):
    """Dense layers of the given widths, with a linear last one."""

    layers: tuple[Dense, ...]
    activation: str = eqx.field(static=True)

    def __init__(
        self, widths: Sequence[int], activation: str, draw: Initialiser, last_gain: float
    ) -> None:
        *hidden, last = itertools.pairwise(widths)
        layers = [Dense(*pair, draw) for pair in hidden]
        if layers:  # a constant observation is standardised to zeros, which would train no weight
            layers[0] = replace(layers[0], bias=0.1 * draw.normal(widths[1]))
        self.layers = (*layers, Dense(*last, draw, last_gain))
        self.activation = activation

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        for layer in self.layers[:-1]:
            x = ACTIVATIONS[self.activation](layer(x))
        return self.layers[-1](x)

    def with_unit_weights(self) -> MLP:
        """Scale the weights into each hidden unit to length 1.

        Under a normalising activation weights otherwise grow, and each step turns them less.
        """
        *hidden, last = self.layers
        scaled = [
            replace(each, weight=each.weight * jax.lax.rsqrt((each.weight**2).sum(0) + 1e-12))
            for each in hidden
        ]
        return replace(self, layers=(*scaled, last))


@stored("dense")
class Convolution(eqx.Module):
    """Square windows of `span` × `span` tiles, each `stride` pixels wide, through a dense layer.

    Inside a loop, XLA's own convolution trains some 25 times more slowly than this on a CPU.
    """

    dense: Dense
    stride: int = eqx.field(static=True)
    span: int = eqx.field(static=True)

    def __init__(
        self, inputs: int, outputs: int, stride: int, span: int, draw: Initialiser
    ) -> None:
        self.dense = Dense(inputs * (stride * span) ** 2, outputs, draw)
        self.stride, self.span = stride, span

    def side(self, pixels: int) -> int:
        """Return the length of an output side."""
        return -(-pixels // self.stride) - self.span + 1

    def __call__(self, image: Float[Array, "B H W C"]) -> Float[Array, "B h w outputs"]:
        batch, height, width, _ = image.shape
        rows, columns, stride = self.side(height), self.side(width), self.stride
        padded = jnp.pad(image, [(0, 0), (0, -height % stride), (0, -width % stride), (0, 0)])
        tiles = padded.reshape(batch, rows + self.span - 1, stride, columns + self.span - 1, -1)
        tiles = tiles.swapaxes(2, 3).reshape(*tiles.shape[:2], tiles.shape[3], -1)
        offsets = list(itertools.product(range(self.span), repeat=2))
        windows = [np.s_[:, i : i + rows, j : j + columns] for i, j in offsets]
        weight, bias = self.dense.weight, self.dense.bias
        if tiles.shape[-1] <= len(bias):
            return self.dense(jnp.concatenate([tiles[window] for window in windows], axis=-1))
        # Shifting the tiles' products moves less memory than shifting the tiles.
        weight = (
            weight.reshape(len(offsets), -1, len(bias)).swapaxes(0, 1).reshape(tiles.shape[-1], -1)
        )
        products = tiles.reshape(-1, len(weight)) @ weight
        parts = jnp.split(products.reshape(*tiles.shape[:3], -1), len(offsets), axis=-1)
        return sum((part[window] for part, window in zip(parts, windows, strict=True)), bias)


@stored("layers", "dense")
class ConvNet(eqx.Module):
    """Convolutions chosen from the image's size. At 84 × 84 they are those of Mnih et al. 2013."""

    layers: tuple[Convolution, ...]
    dense: Dense

    def __init__(self, shape: tuple[int, ...], draw: Initialiser) -> None:
        height, width, channels = shape
        layers: list[Convolution] = []
        while not layers or min(height, width) > 12 or (len(layers) == 1 and layers[0].stride > 1):
            side = min(height, width)
            stride = 4 if side >= 32 else 2 if side > 12 else 1
            outputs = 32 if layers else 16
            layer = Convolution(channels, outputs, stride, 2 if stride > 1 else min(3, side), draw)
            height, width, channels = layer.side(height), layer.side(width), outputs
            layers.append(layer)
        self.layers = tuple(layers)
        self.dense = Dense(height * width * channels, 256 if min(shape[:2]) >= 64 else 128, draw)

    def __call__(self, image: Float[Array, "*batch H W C"]) -> Float[Array, "*batch features"]:
        x = image.reshape(-1, *image.shape[-3:])
        for layer in self.layers:
            x = jax.nn.relu(layer(x))
        return jax.nn.relu(self.dense(x.reshape(*image.shape[:-3], -1)))
