"""Rejax's PPO at the settings in its repository, with JAX's compilation cache on as ours is."""

import jax
import numpy as np
from rejax import PPO

from benchmarks import environments
from benchmarks.peers.clock import Clock

SETTINGS = {
    "Pendulum-v1": {
        "agent_kwargs": {"activation": "swish"},
        "num_envs": 100,
        "num_steps": 100,
        "num_epochs": 10,
        "num_minibatches": 10,
        "learning_rate": 1e-3,
        "max_grad_norm": 10,
        "gamma": 0.995,
        "ent_coef": 0.0,
        "normalize_observations": True,
    },
    "CartPole-v1": {
        "agent_kwargs": {"activation": "tanh"},
        "num_envs": 5,
        "num_steps": 100,
        "num_epochs": 5,
        "num_minibatches": 5,
        "learning_rate": 7.5e-4,
        "max_grad_norm": 0.5,
        "gamma": 0.99,
        "ent_coef": 0.01,
    },
}


def main():
    clock = Clock()
    task = clock.job["task"]
    jax.config.update("jax_compilation_cache_dir", clock.job["cache"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    algorithm = PPO.create(env=task, **SETTINGS[task])
    state = jax.jit(algorithm.init_state)(jax.random.PRNGKey(clock.job["seed"]))
    rounds = max(clock.job["every"] // (algorithm.num_envs * algorithm.num_steps), 1)
    advance = jax.jit(lambda state: jax.lax.fori_loop(0, rounds, lambda _, s: algorithm.train_iteration(s), state))

    @jax.jit
    def act(state, observations):
        keys = jax.random.split(jax.random.PRNGKey(0), len(observations))
        actions = jax.vmap(algorithm.make_act(state))(observations, keys)
        return actions if algorithm.discrete else actions.reshape(len(observations), -1)

    def score(state):
        return environments.mean_return(task, lambda seen: np.asarray(act(state, seen)), 10, int(state.global_step))

    while True:
        state = jax.block_until_ready(advance(state))
        with clock.paused():
            mean = score(state)
        if clock.note(state.global_step, mean):
            return clock.report()


if __name__ == "__main__":
    main()
