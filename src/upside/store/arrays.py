"""A pytree and a JSON header in one safetensors file. Reading one runs no code."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from upside.store.files import FORMAT, reading, replacing, to_json, versioned


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def save_arrays(path: Path, tree: Any, header: dict[str, Any]) -> None:
    arrays = {
        _name(at): np.asarray(leaf, order="C") for at, leaf in jax.tree.leaves_with_path(tree)
    }
    with replacing(path) as draft:
        try:
            save_file(arrays, draft, {"upside": to_json({"format": FORMAT} | header)})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        os.chmod(draft, path.parent.stat().st_mode & 0o666)  # safetensors makes it private


def read_header(path: Path) -> dict[str, Any]:
    with reading(path), safe_open(path, "np") as file:
        return versioned(file.metadata()["upside"], path)


def read_arrays(path: Path, like: Any) -> Any:
    """Fill a tree of the same structure and shapes as `like`."""
    with reading(path), safe_open(path, "np") as file:

        def read(at: Any, expected: Any) -> jax.Array:
            array = file.get_tensor(_name(at))
            if (array.shape, array.dtype) != (expected.shape, expected.dtype):
                raise ValueError(f"{_name(at)} has shape {array.shape}, not {expected.shape}")
            return jax.device_put(array)

        return jax.tree.map_with_path(read, like)
