"""The settings that `tune` tries for each algorithm.

A pair is a range that is searched on a log scale, and a list holds the values to try. Either
widens to hold the starting value, and a range that then holds 0 is searched on a linear scale.
"""

from __future__ import annotations

from typing import Any

_DISCOUNT = [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]
_LAMBDA = [0.8, 0.9, 0.95, 0.98]
_LAYERS = ["32,32", "64,64", "128,128"]
_REPLAY = {
    "gamma": _DISCOUNT,
    "n_steps": [1, 3, 5],
    "batch_size": [64, 128, 256],
    "net_arch": _LAYERS,
}

SPACES: dict[str, dict[str, Any]] = {
    "reinforce": {
        "learning_rate": (5e-4, 2e-2),
        "gamma": _DISCOUNT,
        "n_episodes": [4, 8, 16, 32],
        "ent_coef": [0.0, 0.001, 0.01],
    },
    "a2c": {
        "learning_rate": (2e-4, 1e-2),
        "gamma": _DISCOUNT,
        "gae_lambda": [*_LAMBDA, 1.0],
        "n_steps": [4, 8, 16, 32],
        "ent_coef": (1e-4, 5e-2),
    },
    "ppo": {
        "learning_rate": (3e-4, 6e-3),
        "gamma": _DISCOUNT,
        "gae_lambda": _LAMBDA,
        "n_steps": [16, 32, 64, 128],
        "n_epochs": [4, 8, 12],
        "ent_coef": (3e-4, 5e-2),
        "activation": ["tanh", "relu"],
    },
    "dqn": {
        **_REPLAY,
        "learning_rate": (1e-4, 4e-3),
        "target_update_interval": [64, 256, 1024],
        "exploration_fraction": (0.03, 0.5),
    },
    "sac": {**_REPLAY, "learning_rate": (2e-4, 6e-3), "tau": (0.002, 0.05)},
    "udrl": {
        "learning_rate": (2e-4, 5e-3),
        "buffer_size": [100, 300, 600],
        "last_few": [16, 32, 100],
        "n_updates": [50, 100, 200],
        "segments": ["trailing", "any"],
        "conditioning": ["gated", "bilinear"],
    },
    "udrl-advantage": {
        "learning_rate": (3e-4, 4e-3),
        "gamma": _DISCOUNT,
        "gae_lambda": _LAMBDA,
        "ambition": (0.5, 3.0),
        "n_episodes": [8, 16, 32],
        "ent_coef": (5e-4, 2e-2),
    },
    "es": {
        "learning_rate": (5e-3, 0.3),
        "delta_std": (0.01, 0.4),
        "n_delta": [8, 16, 32, 64],
        "net_arch": ["", "16", "32,32"],
    },
    "wann": {
        "population": [32, 64, 128],
        "tournament_size": [4, 8, 16],
        "simplicity": [0.2, 0.5, 0.8],
        "tune_fraction": [0.0, 0.15, 0.3],
    },
}
