"""Trees of arrays and a JSON header in one safetensors file. Reading one runs no code."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from upside.core.stored import declared_names
from upside.storage.files import reading, replacing, to_json, versioned
from upside.storage.migrations import FORMAT


def named_leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each array of a tree with its name in a file, in the order of `jax.tree.leaves`."""
    declared = declared_names(type(tree)) or {}
    for path, child in jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree):
        if not path:
            yield prefix.removesuffix("."), child
        else:
            field = jax.tree_util.keystr(path, simple=True)
            name = declared.get(field, field)
            yield from named_leaves(child, f"{prefix}{name}." if name else prefix)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def save_arrays(path: Path, tree: Any, header: dict[str, Any], former: Path | None = None) -> None:
    """Write a file in one step. The one that it replaces becomes `former`, if that is given."""
    arrays = {
        name: np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf, order="C")
        for name, leaf in named_leaves(tree)
    }
    checksums = {name: _checksum(array) for name, array in arrays.items()}
    with replacing(path, former) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        try:
            save_file(
                arrays, draft, {"upside": to_json({"format": FORMAT, **header, "crc32": checksums})}
            )
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        draft.chmod(mode)  # safetensors makes it private


class ArrayFile:
    def __init__(self, file: Any, path: Path) -> None:
        self._file, self.header = file, versioned(file.metadata()["upside"], path)

    def array(self, name: str) -> np.ndarray:
        array = self._file.get_tensor(name)
        if _checksum(array) != self.header["crc32"][name]:
            raise ValueError(f"{name} does not match its checksum")
        return array

    def fits(self, like: Any, prefix: str) -> bool:
        """Whether the arrays under a prefix have the names and the leading axes of this tree's."""
        wanted = {name: leaf.shape for name, leaf in named_leaves(like, prefix)}
        return wanted.keys() == {
            name for name in self.header["crc32"] if name.startswith(prefix)
        } and all(
            tuple(self._file.get_slice(name).get_shape())[: len(shape)] == shape
            for name, shape in wanted.items()
        )

    def tree(self, like: Any, prefix: str = "") -> Any:
        """Fill a tree of the same structure and shapes as `like`."""

        def read(name: str, expected: Any) -> jax.Array:
            array = jax.device_put(self.array(name))
            array = jax.random.wrap_key_data(array) if _is_key(expected) else array
            if (array.shape, array.dtype) != (expected.shape, expected.dtype):
                raise ValueError(f"{name} has shape {array.shape}, not {expected.shape}")
            return array

        leaves = [read(name, leaf) for name, leaf in named_leaves(like, prefix)]
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    def record(self, kind: Any, prefix: str) -> Any:
        """Fill a named tuple whose fields are NumPy arrays of any shape."""
        blank = kind(*kind._fields)
        return kind(*(self.array(name) for name, _ in named_leaves(blank, prefix)))


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[ArrayFile]:
    with reading(path), safe_open(path, "np") as file:
        yield ArrayFile(file, path)
