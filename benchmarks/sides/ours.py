"""Upside's side of speed.py: WORK [ARGUMENTS]. Each has the peer's settings."""

import contextlib
import json
import sys
import time

import numpy as np

import upside
from upside.core.reports import Progress

ZOO = {"lr_schedule": "constant", "candidates": 0}
REPLAY = ZOO | {
    "n_envs": 1,
    "updates_per_step": 1,
    "n_steps": 1,
    "activation": "relu",
    "learning_starts": 100,
}
WIDE = {"net_arch": (256, 256)}


def progress(env, algorithm, **options):
    from upside.run.launch import training

    with contextlib.closing(
        training(env, algorithm, {}, upside.Options(steps=10**7, **options))
    ) as reports:
        yield from (report for report in reports if isinstance(report, Progress))


def pace(env, algorithm, warm_up, steps, **options):
    reports = progress(env, algorithm, compiled=False, **options)
    first = next(report for report in reports if report.steps >= warm_up)
    last = next(report for report in reports if report.steps >= first.steps + steps)
    return {
        "seconds": (last.seconds - first.seconds) / (last.steps - first.steps),
        "phases": last.phases,
    }


def ppo():
    settings = dict(
        n_envs=16, n_steps=1024, batch_size=64, n_epochs=4, gamma=0.999, gae_lambda=0.98
    )
    return pace(
        "LunarLander-v3",
        upside.PPO(**settings, **ZOO, ent_coef=0.01, learning_rate=3e-4),
        1,
        49_152,
    )


def dqn():
    settings = dict(
        learning_rate=6.3e-4,
        buffer_size=50_000,
        target_update_interval=250,
        double=False,
        dueling=False,
    )
    return pace("LunarLander-v3", upside.DQN(**settings, **REPLAY, **WIDE), 200, 3000)


def sac():
    return pace(
        "Pendulum-v1",
        upside.SAC(**REPLAY, **WIDE, batch_size=256, learning_rate=1e-3, tau=0.005),
        150,
        800,
    )


def es():
    return pace("Swimmer-v5", upside.ES(n_delta=8, n_top=8), 1, 48_000)


def pixels(device="cpu"):
    seen = dict(grayscale=True, resize=84, frame_stack=4)
    algorithm = upside.PPO(n_envs=8, n_steps=128, batch_size=256, n_epochs=4, **seen)
    return pace(
        "VizdoomTakeCover-v1", algorithm, 1, 2048, env_kwargs={"frame_skip": 4}, device=device
    )


def compiled(algorithm, steps, seeds=1, together=False):
    """Time whole runs of the compiled loop after a first, one after another or under `vmap`."""
    import jax

    from upside.collect.compiled import CompiledCollector
    from upside.core.codec import Codec
    from upside.core.experience import Clock
    from upside.envs.compiled.classic import Pendulum
    from upside.run.backend import prepare_jax
    from upside.run.loop import CompiledLoop

    prepare_jax()
    env, times = Pendulum(), []
    loop = CompiledLoop(
        algorithm,
        CompiledCollector(env, Codec(env.observation_space, env.action_space, limit=200)),
        0,
        steps,
        steps,
    )

    def one(seed):
        at = loop.first_position(seed, loop.stream._replace(offset=seed.astype(int) * 2**20))
        goal = Clock.at(steps, steps)
        return loop._iterate_until(at, np.zeros(3, np.float32), goal, 10**6, seed, loop.stream)[
            0
        ].state

    numbers = np.arange(seeds, dtype=np.uint32)
    run, batches = (jax.jit(jax.vmap(one)), [numbers]) if together else (jax.jit(one), numbers)
    jax.block_until_ready(run(batches[0]))
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready([run(batch) for batch in batches])
        times.append(time.perf_counter() - start)
    return {"seconds": np.median(times), "all": times}


def compiled_ppo(seeds=1, together=""):
    settings = dict(
        n_envs=4,
        n_steps=1024,
        n_epochs=2,
        activation="relu",
        gamma=0.9,
        learning_rate=1e-3,
        normalize=False,
    )
    return compiled(upside.PPO(**settings, **ZOO), 303_104, int(seeds), bool(together))


def compiled_sac():
    settings = dict(batch_size=100, buffer_size=10_000, learning_rate=1e-3, normalize=False)
    return compiled(upside.SAC(**settings, **REPLAY), 10_000)


def compiled_es(members=256):
    members = int(members)
    return compiled(
        upside.ES(n_delta=members // 2, n_envs=members, net_arch=16), 20 * 200 * members
    )


def act():
    agent = upside.train("LunarLander-v3", "ppo", steps=1, eval_episodes=2, progress=False)
    observation = np.zeros(8, np.float32)
    agent.act(observation)
    start = time.perf_counter()
    for _ in range(20_000):
        agent.act(observation)
    return {"seconds": (time.perf_counter() - start) / 20_000}


def start():
    """Note when the first step of training is taken."""
    from upside.collect.host import HostCollector

    moments, tick = [], HostCollector._tick
    HostCollector._tick = lambda *arguments: (tick(*arguments), moments.append(time.time()))[0]
    next(progress("LunarLander-v3", "ppo"))
    return {"at": moments[0]}


print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
