"""The side of Rejax and evosax in speed.py: WORK [SIZE]. Compiling and evaluation are left out."""

import json
import sys
import time

import jax


def repeatedly(function, argument):
    compiled, times = jax.jit(function), []
    for _ in range(4):
        start = time.perf_counter()
        jax.block_until_ready(compiled(argument))
        times.append(time.perf_counter() - start)
    return {"seconds": times[1:]}


def trainer(name, steps, **settings):
    import rejax

    shared = {
        "env": "Pendulum-v1",
        "agent_kwargs": {"activation": "relu"},
        "skip_initial_evaluation": True,
    }
    made = getattr(rejax, name).create(total_timesteps=steps, eval_freq=steps, **shared, **settings)
    made = made.replace(eval_callback=lambda *_: 0)
    return lambda key: made.train(key)[0].actor_ts.params


def ppo(seeds=1):
    train = trainer(
        "PPO",
        303_104,
        num_envs=4,
        num_steps=1024,
        num_epochs=2,
        num_minibatches=16,
        gamma=0.9,
        learning_rate=1e-3,
    )
    keys = jax.random.split(jax.random.PRNGKey(0), seeds)
    return repeatedly(jax.vmap(train), keys) if seeds > 1 else repeatedly(train, keys[0])


def sac():
    train = trainer(
        "SAC", 10_000, batch_size=100, buffer_size=10_000, fill_buffer=100, learning_rate=1e-3
    )
    return repeatedly(train, jax.random.PRNGKey(0))


def es(members=256):
    from evosax.algorithms import Open_ES
    from evosax.problems import GymnaxProblem
    from evosax.problems.networks import MLP

    problem = GymnaxProblem(
        "Pendulum-v1", MLP((16, 1), output_fn=lambda x, key: 2 * jax.numpy.tanh(x))
    )
    solution, generations = problem.sample(jax.random.key(0)), 100
    strategy = Open_ES(members, solution)
    settings = strategy.default_params

    def generation(carry, key):
        population, state = strategy.ask(key, carry[0], settings)
        fitness, seen, _ = problem.eval(key, population, carry[1])
        return (strategy.tell(key, population, -fitness, state, settings)[0], seen), None

    def evolve(key):
        start = strategy.init(key, solution, settings), problem.init(key)
        return jax.lax.scan(generation, start, jax.random.split(key, generations))[0][0].mean

    return repeatedly(evolve, jax.random.key(0))


print(json.dumps(globals()[sys.argv[1]](*map(int, sys.argv[2:]))))
