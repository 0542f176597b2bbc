"""A tree that is cheap to pass to a jitted function many times."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import jax


@dataclass(frozen=True, eq=False)
class Layout:
    """A tree's structure. Equal ones are the same object, so they compare at once."""

    structure: Any


_layout_of = functools.lru_cache(maxsize=256)(Layout)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Flat:
    """Walking the modules of a small network takes longer than running it. A list is quick."""

    leaves: list[Any]
    layout: Layout = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> Flat:
        if isinstance(tree, Flat):
            return tree
        leaves, structure = jax.tree.flatten(tree)
        return cls(leaves, _layout_of(structure))

    @property
    def tree(self) -> Any:
        return jax.tree.unflatten(self.layout.structure, self.leaves)
