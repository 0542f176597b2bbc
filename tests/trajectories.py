"""Experience and states that are written out in a test, where no environment is needed."""

import jax
import numpy as np

from upside.core.experience import TimeStep, Trajectory
from upside.core.spec import Part, Spec

DISCRETE = Spec((Part((), "numbers", (1,)),), 1, (2,), (), limit=8)
CONTINUOUS = Spec(DISCRETE.parts, 1, (), (True,), limit=8)


def lane(story, spec=DISCRETE, *, seen=0, next_seen=0, action=0, reward=1):
    """Return one lane, with a letter a step: "." goes on, "T" terminates, "L" meets a time limit,
    and " " is padding. The other arguments are a number, or one for each step.
    """
    letters = np.array([*story])[:, None]
    elapsed = np.zeros(letters.shape, np.int32)
    for step in range(1, len(story)):
        elapsed[step] = (elapsed[step - 1] + 1) * (story[step - 1] == ".")

    def column(values):
        return np.broadcast_to(np.float32(values), len(story))[:, None]

    def time_step(vector, reward, elapsed):
        mask = np.ones((*letters.shape, spec.discrete_values), bool)
        info_metrics = np.zeros((*letters.shape, len(spec.info_metrics)), np.float32)
        return TimeStep(column(vector)[..., None], (), mask, reward, elapsed, info_metrics)

    reward = column(reward)
    return Trajectory(
        time_step=time_step(seen, np.where(elapsed > 0, np.roll(reward, 1), 0), elapsed),
        carry=np.zeros((*letters.shape, 0), np.float32),
        action=column(action)[..., None],
        reward=reward,
        terminated=letters == "T",
        truncated=letters == "L",
        valid=letters != " ",
        next_time_step=time_step(next_seen, reward, elapsed + 1),
    )


def shapes_of(algorithm, spec):
    return jax.eval_shape(lambda: algorithm.init(spec, jax.random.key(0)))


def blank_state(algorithm, spec, arrays=None):
    """Return a state without compiling: variances 1, all else 0, but for `arrays`, by path."""
    arrays = dict(arrays or {})

    def fill(path, like):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        return np.full(like.shape, arrays.pop(name, name.endswith("variance")), like.dtype)

    state = jax.tree.map_with_path(fill, shapes_of(algorithm, spec))
    assert not arrays, f"the state has no {list(arrays)}"
    return state


def compiled(function, *arguments):
    """Call a function as one program, which is quicker than compiling each of its operations."""
    return jax.tree.map(np.asarray, jax.jit(function)(*arguments))
