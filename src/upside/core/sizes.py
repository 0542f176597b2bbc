"""Refusing spaces that no network could learn on, before any array is made for them."""

from __future__ import annotations

import math
from typing import Any

from gymnasium import Space, spaces

from upside.core.errors import UsageError
from upside.core.images import is_image, perceived_shape
from upside.core.machine import require_memory
from upside.core.protocols import Perception
from upside.core.spaces import discrete_sizes, leaves

_MOST_VALUES = 2**24  # indices travel as float32, which counts no further
_MOST_PIXELS, _MOST_FRAMES = 2**28, 1_000
# The least that one costs, in a narrow layer with its optimiser and in a small batch.
_VALUE_BYTES, _EMBEDDED_BYTES, _PIXEL_BYTES = 4096, 1024, 128


def check_sizes(
    observation_space: Space[Any], action_space: Space[Any], perception: Perception
) -> None:
    """Refuse spaces, a `resize` or a `frame_stack` that are too large."""
    if (frames := perception.frame_stack) > _MOST_FRAMES:
        raise UsageError(f"frame_stack must be at most {_MOST_FRAMES:,}, not {frames:,}")
    numbers = categories = pixels = 0
    for _, leaf in leaves(observation_space, "observation"):
        if is_image(leaf):
            pixels += math.prod(perceived_shape(leaf, perception))
        elif isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            categories += sum(discrete_sizes(leaf).tolist())
        else:
            numbers += math.prod(leaf.shape)
    stacked = f", with a frame_stack of {frames:,}," * (frames > 1)
    _check(
        f"an observation{stacked} has {numbers * frames:,} numbers",
        numbers * frames,
        _VALUE_BYTES,
        "Observe fewer, or declare pictures as a Box of uint8.",
    )
    _check(
        f"the observation space has {categories:,} discrete values",
        categories,
        _EMBEDDED_BYTES,
        "Split it into a MultiDiscrete of small components, or declare counts as a Box.",
    )
    _check(
        f"an observation{stacked} has {pixels * frames:,} pixel values",
        pixels * frames,
        _PIXEL_BYTES,
        "Set a smaller resize, such as 84,84.",
        most=_MOST_PIXELS,
    )
    outputs = _outputs(action_space)
    _check(
        f"the action space takes {outputs:,} network outputs",
        outputs,
        _VALUE_BYTES,
        "Use fewer: a MultiDiscrete of small components, or a Box for a quantity.",
    )


def _outputs(action_space: Space[Any]) -> int:
    """Count the continuous dimensions and the logits, padded to the widest component."""
    dimensions = components = widest = 0
    for _, leaf in leaves(action_space, "action"):
        if isinstance(leaf, spaces.Box):
            dimensions += math.prod(leaf.shape)
        else:
            components += math.prod(leaf.shape)
            sizes = (
                2 if isinstance(leaf, spaces.MultiBinary) else discrete_sizes(leaf).max(initial=0)
            )
            widest = max(widest, int(sizes))
    return dimensions + components * widest


def _check(fact: str, count: int, each: int, advice: str, most: int = _MOST_VALUES) -> None:
    if count > most:
        raise UsageError(f"{fact}, and at most {most:,} are supported. {advice}")
    require_memory(count * each, f"{fact}, so learning", advice)
