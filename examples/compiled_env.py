"""An environment written in JAX, so that the whole training loop compiles."""

import jax
import jax.numpy as jnp
from gymnasium import spaces

import upside


class Puck:
    """Push a puck to the middle of a line and stop it there."""

    observation_space = spaces.Box(-jnp.inf, jnp.inf, (2,))
    action_space = spaces.Box(-1, 1, (1,))
    max_episode_steps = 100

    def reset(self, key):
        state = jax.random.uniform(key, (2,), minval=-1, maxval=1)
        return state, state

    def step(self, state, action, key):
        velocity = state[1] + 0.1 * action[0]
        state = jnp.stack([state[0] + 0.1 * velocity, velocity])
        parked = jnp.abs(state).max() < 0.05
        return state, upside.Outcome(state, reward=-jnp.abs(state[0]), terminated=parked)


if __name__ == "__main__":
    upside.train(Puck(), steps=100_000)
