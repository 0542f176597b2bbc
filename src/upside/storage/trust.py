"""Which environment files and modules this user has named, and so may be imported unasked.

The record lies outside the run, so a run from someone else cannot vouch for itself.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

import platformdirs

from upside.storage.files import claim_folder


def _marker(environment: dict[str, Any]) -> Path:
    """A record's random id vouches for its relative path, wherever the project is copied to."""
    keys = ["reference", "env_kwargs", *(["file", "id"] if environment.get("file") else [])]
    named = json.dumps([environment.get(key) for key in keys], sort_keys=True)
    digest = hashlib.sha256(named.encode()).hexdigest()
    return platformdirs.user_state_path("upside") / "trusted" / digest


def remember(environment: dict[str, Any]) -> None:
    if not environment["reference"]:
        return
    with contextlib.suppress(OSError):  # without a home folder, the user names it again
        claim_folder(_marker(environment))


def is_trusted(environment: dict[str, Any]) -> bool:
    plain_id = ":" not in environment["reference"] and not environment["env_kwargs"]
    plain_id &= not environment.get("file")
    return plain_id or _marker(environment).exists()
