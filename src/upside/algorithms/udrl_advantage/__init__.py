"""Upside-down RL with a baseline: the learner, its behaviour function, and its commands."""

from upside.algorithms.udrl_advantage.algorithm import AdvantageUDRL

__all__ = ["AdvantageUDRL"]
