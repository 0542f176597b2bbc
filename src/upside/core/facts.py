"""What is known of a task and its budget when settings are chosen."""

from __future__ import annotations

from dataclasses import dataclass

from upside.core.spec import Spec

_LEAST_AHEAD, _NOISY_AHEAD, _SPARSE_AHEAD, _MOST_AHEAD = 30, 100, 200, 1_000  # steps
_BUDGET_PER_STEP_AHEAD = 300


@dataclass(frozen=True)
class Facts:
    """Nothing here is timed, so the same task and budget always give the same settings."""

    spec: Spec
    budget: int  # in steps
    horizon: int  # the most steps that an episode is expected to take
    ends_early: bool = False  # random play met an ending before that
    survival: bool = False  # and most of its steps paid for going on
    sparse: bool = False  # nearly every step of it got the same reward
    late: bool = False  # the whole return is paid on the last step
    noisy: bool = False  # chance, or data from outside, moves much of what a step brings
    clocked: bool = False  # the observation counts the steps, as where something must last

    @property
    def discount(self) -> float:
        """Return a γ that looks as far ahead as rewards need, and as the budget can learn."""
        if self.late:
            ahead = self.horizon / 2
        elif self.sparse or self.clocked:
            ahead = min(self.horizon, _SPARSE_AHEAD)
        elif self.noisy:  # each further step adds its noise to the values
            ahead = min(self.horizon / 10, _NOISY_AHEAD)
        elif self.ends_early:
            ahead = min(self.horizon / 5, _SPARSE_AHEAD)
        else:  # a gait or a cycle may pay off slowly
            ahead = min(self.horizon, self.budget / _BUDGET_PER_STEP_AHEAD)
        return round(1 - 1 / min(max(ahead, _LEAST_AHEAD), _MOST_AHEAD), 3)
