"""The tasks of the no-flags suite. Each is a function that makes an environment, so it has no id."""

import functools
import sys
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym

sys.path.append(str(Path(__file__).parents[1] / "examples"))


def door_key():
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make("MiniGrid-DoorKey-6x6-v0"))


def minatar(game):
    import minatar.gym

    if f"MinAtar/{game}-v1" not in gym.registry:
        minatar.gym.register_envs()
    return gym.make(f"MinAtar/{game}-v1")


def battery():
    from battery_env import Battery

    return Battery(hard_limit=True)


def held_out_saving(agent):
    from battery_env import backtest

    def policy(observation, info):
        return agent.act(observation)

    policy.reset = agent.reset
    return backtest(policy, hard_limit=True)["saving"]


class Row(NamedTuple):
    make: object
    steps: int
    target: float
    random: float | None = None  # the return of random play, where scores are normalised


def row(name, *numbers):
    return Row(lambda: gym.make(name), *numbers)


SUITE = {
    "MountainCarContinuous": row("MountainCarContinuous-v0", 50_000, 93),
    "Pendulum": row("Pendulum-v1", 20_000, -157),
    "MountainCar": row("MountainCar-v0", 120_000, -105),
    "Acrobot": row("Acrobot-v1", 100_000, -80),
    "LunarLander": row("LunarLander-v3", 100_000, 250),
    "LunarLanderContinuous": row("LunarLanderContinuous-v3", 100_000, 260),
    "BipedalWalker": row("BipedalWalker-v3", 200_000, 290),
    "Swimmer": row("Swimmer-v5", 300_000, 300),
    "Taxi": row("Taxi-v4", 200_000, 7.5),
    "SparseSwingUp": row("shimmy:dm_control/cartpole-swingup_sparse-v0", 100_000, 700),
    "RepeatPrevious": row("popgym:popgym-RepeatPreviousEasy-v0", 300_000, 0.9),
    "DoorKey": Row(door_key, 200_000, 0.95),
    "Breakout": Row(functools.partial(minatar, "Breakout"), 1_000_000, 25),
    "Inventory": row("inventory_env:Inventory-v0", 500_000, -411_000),
    "Battery": Row(battery, 300_000, 17.6),
}
# The targets are TD3's returns after a million steps.
MUJOCO = {
    "Hopper": row("Hopper-v5", 100_000, 3_226, 19),
    "Walker2d": row("Walker2d-v5", 100_000, 3_946, 3),
    "HalfCheetah": row("HalfCheetah-v5", 100_000, 10_574, -289),
    "Ant": row("Ant-v5", 100_000, 3_942, -70),
    "Humanoid": row("Humanoid-v5", 100_000, 5_165, 120),
}
