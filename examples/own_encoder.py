"""Train with a network of your own, save the agent, and load it again.

Each product of the warehouse goes through the same small network, so what is learned about one
helps with the others.
"""

import tempfile
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp

import upside

WAREHOUSE = f"{Path(__file__).with_name('inventory_env.py')}:Inventory-v0"


def products(observation):
    """Return a row of numbers for each product."""
    columns = [observation[key] for key in ("on_hand", "forecast", "supplier_open", "pipeline")]
    return jnp.column_stack(columns)


class PerProduct(eqx.Module):
    network: eqx.nn.MLP

    def __init__(self, example, *, key):
        """`example` is an observation of zeros, from which to read shapes."""
        self.network = eqx.nn.MLP(products(example).shape[1], 16, 32, 1, jnp.tanh, key=key)

    def __call__(self, observation):
        """Turn one observation, already standardised, into a vector."""
        features = jax.vmap(self.network)(products(observation))
        return jnp.concatenate([features.ravel(), observation["weekday"]])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        upside.train(
            WAREHOUSE, upside.PPO(encoder=PerProduct), steps=20_000, eval_episodes=5, out=folder
        )
        agent = upside.load(folder, encoder=PerProduct)  # a saved run holds no code
        print(f"Loaded again, it scores {upside.evaluate(agent, episodes=5).mean:,.0f}.")
