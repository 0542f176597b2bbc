"""The algorithms, one to a file or folder. This table loads none of them until one is asked for."""

from __future__ import annotations

import importlib
from typing import Any

from upside.core.errors import unknown
from upside.core.protocols import Algorithm

CLASS_NAMES = {
    "reinforce": "REINFORCE",
    "a2c": "A2C",
    "ppo": "PPO",
    "dqn": "DQN",
    "sac": "SAC",
    "udrl": "UDRL",
    "udrl-advantage": "AdvantageUDRL",
    "es": "ES",
    "wann": "WANN",
}


def named(name: str) -> type[Algorithm[Any]]:
    """Return the class of an algorithm."""
    if name.lower() not in CLASS_NAMES:
        raise unknown("algorithm", name, CLASS_NAMES)
    module = importlib.import_module(f"{__name__}.{name.lower().replace('-', '_')}")
    return getattr(module, CLASS_NAMES[name.lower()])


def is_own(kind: type[Algorithm[Any]]) -> bool:
    """Whether a class is the user's, and so cannot be found by its name."""
    return kind.name not in CLASS_NAMES or named(kind.name) is not kind
