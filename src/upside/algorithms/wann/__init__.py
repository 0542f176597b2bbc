"""Weight-agnostic neural networks: the search, the graphs that it grows, and their picture."""

from upside.algorithms.wann.algorithm import WANN

__all__ = ["WANN"]
