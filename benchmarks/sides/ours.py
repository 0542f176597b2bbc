"""Upside's side of speed.py: WORK [ARGUMENTS]. Each has the peer's settings."""

import contextlib
import json
import sys
import time

import jax
import numpy as np

import upside
from upside.backend import prepare_jax
from upside.collect.compiled import CompiledCollector
from upside.collect.host import HostCollector
from upside.core.codec import Codec
from upside.core.experience import Clock
from upside.core.reports import Progress
from upside.envs.compiled.classic import Pendulum
from upside.training.launch import training
from upside.training.loop import CompiledLoop

PLAIN = "lr_schedule=constant"
REPLAY = f"{PLAIN} n_envs=1 updates_per_step=1 n_steps=1 activation=relu learning_starts=100 weight_norm=false candidates=0"
ENOUGH_SECONDS = 2.0


def named(text):
    return dict(pair.split("=") for pair in text.split())


def progress(env, algorithm, **options):
    options = upside.Options(steps=10**7, compiled=False, **options)
    with contextlib.closing(training(env, algorithm, {}, options)) as reports:
        yield from (report for report in reports if isinstance(report, Progress))


def pace(env, algorithm, warm_up=1, **options):
    reports = progress(env, algorithm, **options)
    first = next(report for report in reports if report.steps >= warm_up)
    last = next(report for report in reports if report.seconds > first.seconds + ENOUGH_SECONDS)
    return {"seconds": [(last.seconds - first.seconds) / (last.steps - first.steps)], "phases": last.phases}  # fmt: skip


def ppo():
    settings = f"{PLAIN} n_envs=16 n_steps=1024 batch_size=64 n_epochs=4 gamma=0.999 gae_lambda=0.98 ent_coef=0.01 learning_rate=3e-4"
    return pace("LunarLander-v3", upside.PPO(**named(settings)))


def dqn():
    settings = f"{REPLAY} net_arch=256,256 learning_rate=6.3e-4 buffer_size=50000 target_update_interval=250 double=false dueling=false"
    return pace("LunarLander-v3", upside.DQN(**named(settings)), 150)


def sac():
    settings = f"{REPLAY} net_arch=256,256 batch_size=256 learning_rate=1e-3 tau=0.005"
    return pace("Pendulum-v1", upside.SAC(**named(settings), policy_delay=1, pessimism=1), 150)


def es():
    return pace("Swimmer-v5", "es")


def pixels(device="cpu"):
    settings = "grayscale=true resize=84 frame_stack=4 n_envs=8 n_steps=128 n_epochs=4"
    options = {"env_kwargs": {"frame_skip": 4}, "device": device}
    return pace("VizdoomTakeCover-v1", upside.PPO(**named(settings)), **options)


def compiled(algorithm, steps, seeds=1, together=False):
    """Time whole runs of the compiled loop after a first: in turn, or together under `vmap`."""
    prepare_jax()
    env, times = Pendulum(), []
    codec = Codec(env.observation_space, env.action_space, limit=env.max_episode_steps)
    loop = CompiledLoop(algorithm, CompiledCollector(env, codec), 0, steps, steps)

    def in_turn(count):
        for loop.seed in np.arange(count, dtype=np.uint32):
            loop.start()
            while loop.steps < steps:
                loop.advance(steps)

    @jax.jit
    @jax.vmap
    def at_once(seed):
        stream, goal = loop.stream._replace(offset=seed.astype(int) << 20), Clock.at(steps, steps)
        start = loop.first_position(seed, stream)
        return loop.iterate_until(start, np.zeros(3, np.float32), goal, steps, seed, stream)[1]

    for count in (1, seeds, seeds, seeds):
        start = time.perf_counter()
        numbers = np.arange(seeds, dtype=np.uint32)
        jax.block_until_ready(at_once(numbers) if together else in_turn(count))
        times.append(time.perf_counter() - start)
    return {"seconds": times[1:]}


def compiled_ppo(seeds=1, together=""):
    settings = f"{PLAIN} n_envs=4 n_steps=1024 n_epochs=2 activation=relu gamma=0.9 learning_rate=1e-3 normalize=false"
    return compiled(upside.PPO(**named(settings)), 303_104, int(seeds), bool(together))


def compiled_sac():
    settings = f"{REPLAY} batch_size=100 buffer_size=10000 learning_rate=1e-3 normalize=false"
    return compiled(upside.SAC(**named(settings), policy_delay=1, pessimism=1), 10_000)


def compiled_es(members=256):
    algorithm = upside.ES(n_delta=int(members) // 2, n_envs=members, net_arch=16)
    return compiled(algorithm, 100 * 200 * int(members))


def act():
    agent = upside.train("LunarLander-v3", "ppo", steps=1, eval_episodes=2, progress=False)
    observation = np.zeros(8, np.float32)
    agent.act(observation)
    start = time.perf_counter()
    for _ in range(20_000):
        agent.act(observation)
    return {"seconds": [(time.perf_counter() - start) / 20_000]}


def start():
    """Note when the first step of training has been taken."""
    moments, tick = [], HostCollector._tick
    HostCollector._tick = lambda *arguments: (tick(*arguments), moments.append(time.time()))[0]
    next(progress("LunarLander-v3", "ppo"))
    return {"at": moments[0]}


print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
