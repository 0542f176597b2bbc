"""From a time step to one vector of features."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from upside.core.errors import UsageError
from upside.core.experience import Results, TimeStep
from upside.core.spec import Path, Spec
from upside.core.stored import stored
from upside.maths.moments import Moments, Statistics
from upside.networks.layers import ConvNet, Initialiser, replace

_CLIP = 10.0  # standard deviations
_WIDEST_ONE_HOT = 1024
_EMBEDDING = 32


@stored("numbers", "images", "flags")
class Normaliser(Statistics):
    """Running statistics of each number, and of all the pixels of each image."""

    numbers: Moments
    images: tuple[Moments, ...]
    flags: Float[Array, "numbers"]  # 1 while every value so far has been 0 or 1
    spec: Spec = eqx.field(static=True)

    @classmethod
    def empty(cls, spec: Spec) -> Normaliser:
        pixels = tuple(Moments.empty() for _ in spec.images)
        return cls(Moments.empty(spec.numbers), pixels, jnp.ones(spec.numbers), spec)

    def frames(self, vector: Array) -> Float[Array, "*batch frames values"]:
        spec = self.spec
        return vector.reshape(*vector.shape[:-1], spec.frames, spec.vector_size // spec.frames)

    def observe(self, time_step: TimeStep, valid: Bool[Array, "T lanes"]) -> Normaliser:
        newest = self.frames(time_step.vector)[..., -1, : self.spec.numbers]
        images = []
        for moments, image in zip(self.images, time_step.images, strict=True):
            every = -(-len(image) // 4)  # four steps of every lane are pixels enough
            pixels = image[::every] / 255
            used = jnp.broadcast_to(valid[::every, :, None, None, None], pixels.shape)
            images.append(moments.merge(Moments.of(pixels, used)))
        flags = self.flags * ((newest == newest**2) | ~valid[..., None]).all((0, 1))
        numbers = self.numbers.merge(Moments.of(newest, valid))
        return Normaliser(numbers, tuple(images), flags, self.spec)

    def observe_sums(self, results: Results) -> Normaliser:
        count = results.lengths.sum().astype(jnp.float32)
        mean, square = (
            self.frames(total.sum((0, 1)))[-1, : self.spec.numbers] / count
            for total in (results.sums, results.squares)
        )
        # Below this floor, the difference of the two sums is only their rounding.
        variance = jnp.maximum(square - mean**2, 1e-6 * square)
        numbers = self.numbers.merge(Moments(count, mean, variance))
        return Normaliser(numbers, self.images, self.flags * (mean == square), self.spec)

    def __call__(self, time_step: TimeStep) -> tuple[Array, Array, list[Array]]:
        """Return standardised numbers and category indices, by frame, and standardised images."""
        numbers, indices = jnp.split(self.frames(time_step.vector), [self.spec.numbers], axis=-1)
        images = [
            moments.standardise(image / 255).clip(-_CLIP, _CLIP)
            for moments, image in zip(self.images, time_step.images, strict=True)
        ]
        # Divided by its own small spread, a rare flag would drown the other inputs.
        variance = jnp.where(
            (self.flags > 0) & (self.numbers.size > 0), 0.25, self.numbers.variance
        )
        numbers = replace(self.numbers, variance=variance).standardise(numbers)
        return numbers.clip(-_CLIP, _CLIP), indices.astype(int), images


@stored("embeddings", "convnets")
class StandardFeatures(eqx.Module):
    """Numbers as they are, categories one-hot or embedded, and a `ConvNet` for each image."""

    embeddings: tuple[Array | None, ...]
    convnets: tuple[ConvNet, ...]
    spec: Spec = eqx.field(static=True)

    def __init__(self, spec: Spec, draw: Initialiser) -> None:
        self.embeddings = tuple(
            draw.normal(count, _EMBEDDING) / 4 if count > _WIDEST_ONE_HOT else None
            for count in spec.categories
        )
        self.convnets = tuple(ConvNet(shape, draw) for shape in spec.images)
        self.spec = spec

    def __call__(self, numbers: Array, indices: Array, images: list[Array]) -> Array:
        batch, pieces = numbers.shape[:-2], [numbers]
        counts = self.spec.categories
        # One comparison makes every one-hot, however many categories there are.
        small = [i for i, table in enumerate(self.embeddings) if table is None]
        if small:
            owners = jnp.array([i for i in small for _ in range(counts[i])])
            values = jnp.array([value for i in small for value in range(counts[i])])
            spread = indices if len(counts) == 1 else indices[..., owners]
            pieces.append((spread == values).astype(jnp.float32))
        pieces += [t[indices[..., i]] for i, t in enumerate(self.embeddings) if t is not None]
        pieces += [net(image) for net, image in zip(self.convnets, images, strict=True)]
        return jnp.concatenate([piece.reshape(*batch, -1) for piece in pieces if piece.size], -1)


@stored("weights")
class CustomFeatures(eqx.Module):
    """A user's module, which sees one observation, nested as its space is."""

    weights: Any
    skeleton: Any = eqx.field(static=True)
    spec: Spec = eqx.field(static=True)

    def __init__(self, make: Callable[..., Any], spec: Spec, draw: Initialiser) -> None:
        example = _nested(spec, *Normaliser.empty(spec)(blank_time_step(spec)))
        self.weights, self.skeleton = eqx.partition(make(example, key=draw.key()), eqx.is_array)
        self.spec = spec
        if not all(map(eqx.is_inexact_array, jax.tree.leaves(self.weights))):
            raise UsageError("the encoder's arrays must all be floats; make other fields static")

    def __call__(self, numbers: Array, indices: Array, images: list[Array]) -> Array:
        if numbers.ndim > 2:
            return jax.vmap(self.__call__)(numbers, indices, images)
        module = eqx.combine(self.weights, self.skeleton)
        return jnp.ravel(module(_nested(self.spec, numbers, indices, images)))


def _nested(spec: Spec, numbers: Array, indices: Array, images: list[Array]) -> Any:
    """Rebuild one observation, with a leading axis of frames where they are stacked."""
    rest, pictures = {"numbers": numbers, "categories": indices}, iter(images)
    values: dict[Path, Array] = {}
    for part in spec.parts:
        if part.kind == "image":
            values[part.path] = next(pictures)
        else:
            value, rest[part.kind] = jnp.split(rest[part.kind], [part.size], axis=-1)
            values[part.path] = value.reshape((spec.frames,) * (spec.frames > 1) + part.shape)

    def below(prefix: Path) -> Any:
        if prefix in values:
            return values[prefix]
        depth = len(prefix)
        children = {p[depth]: below(p[: depth + 1]) for p in values if p[:depth] == prefix}
        return tuple(children.values()) if list(children) == [*range(len(children))] else children

    return below(())


def blank_time_step(spec: Spec) -> TimeStep:
    """Return one time step of the right shapes and types."""
    images = tuple(jnp.zeros(shape, jnp.uint8) for shape in spec.images)
    mask = jnp.ones(spec.discrete_values, bool)
    rest = jnp.zeros(()), jnp.zeros((), int), jnp.zeros(len(spec.info_metrics))
    return TimeStep(jnp.zeros(spec.vector_size), images, mask, *rest)


@stored("normaliser", "features")
class Encoder(eqx.Module):
    """The normaliser, which is measured, and the features, which are learned."""

    normaliser: Normaliser
    features: StandardFeatures | CustomFeatures
    size: int = eqx.field(static=True)
    adapts: bool = eqx.field(static=True)

    def __init__(
        self, spec: Spec, draw: Initialiser, normalize: bool, own: Callable[..., Any] | None = None
    ) -> None:
        self.normaliser, self.adapts = Normaliser.empty(spec), normalize
        self.features = CustomFeatures(own, spec, draw) if own else StandardFeatures(spec, draw)
        self.size = len(self.features(*self.normaliser(blank_time_step(spec))))

    @property
    def spec(self) -> Spec:
        return self.normaliser.spec

    def __call__(self, time_step: TimeStep) -> Float[Array, "*batch size"]:
        return self.features(*self.normaliser(time_step))

    def observe(self, time_step: TimeStep, valid: Bool[Array, "T lanes"]) -> Self:
        """Return the encoder with these observations added to its statistics."""
        if not self.adapts:
            return self
        return replace(self, normaliser=self.normaliser.observe(time_step, valid))

    def observe_sums(self, results: Results) -> Self:
        """The same, from the sums over whole episodes."""
        if not self.adapts:
            return self
        return replace(self, normaliser=self.normaliser.observe_sums(results))
