"""Bringing documents of earlier formats up to the present one, as they are read."""

from __future__ import annotations

from typing import Any

FORMAT = 2
# What the replay learners did in format 1, before these settings existed.
_REPLAY = {"weight_norm": False, "value_unit": "reward"}
_SAC = {"policy_delay": 1, "pessimism": 1.0}


def migrated(data: dict[str, Any]) -> dict[str, Any]:
    """Return a run's description, a policy's header or any other document in the present format."""
    if data["format"] == 1 and "settings" in data:
        # A user's subclass may have any name, so a learner is known by its settings.
        settings = data["settings"]
        if {"updates_per_step", "learning_starts"} <= settings.keys():
            filled = _REPLAY | (_SAC if "target_entropy" in settings else {})
            data = data | {"settings": filled | settings}
    return data | {"format": FORMAT}
