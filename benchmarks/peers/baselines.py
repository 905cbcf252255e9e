"""Stable-Baselines3, sb3-contrib and SBX. Settings marked Zoo are RL Baselines3 Zoo's for the task."""

import time

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from benchmarks import environments
from benchmarks.peers.clock import Clock

ZOO_TRPO_MUJOCO = {"n_steps": 1024, "batch_size": 128, "cg_max_steps": 25, "n_critic_updates": 20}
ZOO_TRPO = {
    "HalfCheetah-v5": ZOO_TRPO_MUJOCO | {"target_kl": 0.04},
    "CartPole-v1": {"n_steps": 512, "batch_size": 512, "cg_damping": 1e-3, "gae_lambda": 0.98, "n_critic_updates": 20},
    "Pendulum-v1": {"n_steps": 1024, "gamma": 0.9, "n_critic_updates": 15, "use_sde": True, "sde_sample_freq": 4},
    "LunarLander-v3": {"n_steps": 512, "cg_damping": 0.01, "gae_lambda": 0.98, "n_critic_updates": 15},
}
ZOO_PPO = {
    "CartPole-v1": (8, {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}),
    "Pendulum-v1": (4, {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}),
}
ZOO_ARS = {
    "Hopper-v5": {"learning_rate": 0.01, "delta_std": 0.025, "n_delta": 8, "n_top": 4, "alive_bonus_offset": -1},
    "HalfCheetah-v5": {"learning_rate": 0.02, "delta_std": 0.03, "n_delta": 32, "n_top": 4},
}


class Pool(VecEnv):
    """EnvPool, which resets on the step after an episode's end, as the VecEnv that resets at once."""

    def __init__(self, task, count, seed):
        import envpool

        self.pool = envpool.make_gymnasium(task, num_envs=count, num_threads=2, seed=seed)
        like = gymnasium.make(task)
        super().__init__(count, like.observation_space, like.action_space)

    def reset(self):
        return self.pool.reset()[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observations, rewards, terminated, truncated, _ = self.pool.step(self.actions.astype(float))
        ended, infos = terminated | truncated, [{} for _ in rewards]
        for slot in np.flatnonzero(ended):
            cut = truncated[slot] and not terminated[slot]
            infos[slot] = {"terminal_observation": observations[slot].copy(), "TimeLimit.truncated": cut}
        if ended.any():
            observations[ended] = self.pool.reset(np.flatnonzero(ended).astype(np.int32))[0]
        return observations, rewards, ended, infos

    def get_attr(self, name, indices=None):
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = None


def build(peer, task, seed):
    library, method, *pooled = peer.split("-")
    classic = task in ZOO_TRPO and task != "HalfCheetah-v5"
    settings = {"gamma": 0.9999} if task == "Swimmer-v5" else {}
    if method == "trpo":
        from sb3_contrib import TRPO as algorithm

        count, settings = 2, settings | ZOO_TRPO.get(task, ZOO_TRPO_MUJOCO)
    elif method == "ars":
        from sb3_contrib import ARS as algorithm

        count, settings = 1, ZOO_ARS[task]
    else:
        algorithm = __import__("sbx" if library == "sbx" else "stable_baselines3").PPO
        # Off the classic tasks: the library's defaults, with its batch of 2,048 steps shared by 8 environments.
        count, own = ZOO_PPO.get(task, (8, {"n_steps": 256}))
        settings |= own
        if task == "CartPole-v1":
            settings |= {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
    if pooled:
        env, settings = Pool(task, 16, seed), settings | {"n_steps": 128}
    else:
        env = DummyVecEnv([lambda: environments.make(task)] * count)
    if not classic:
        env = VecNormalize(env, gamma=settings.get("gamma", 0.99), norm_reward=method != "ars")
    return algorithm("LinearPolicy" if method == "ars" else "MlpPolicy", env, seed=seed, device="cpu", **settings)


class Checker(BaseCallback):
    def __init__(self, clock):
        super().__init__()
        self.clock, self.every = clock, clock.job.get("every", 10**9)
        self.due, self.rounds = self.every, []

    def _on_rollout_start(self):
        self.rounds.append((self.clock.seconds, self.model.num_timesteps))

    def _on_step(self):
        if self.model.num_timesteps < self.due:
            return not self.clock.is_late()
        self.due += self.every
        with self.clock.paused():
            score = self.score()
        return not self.clock.note(self.model.num_timesteps, score)

    def score(self):
        normaliser = self.model.get_vec_normalize_env()

        def act(observations):
            observations = normaliser.normalize_obs(observations) if normaliser else observations
            return self.model.predict(observations, deterministic=True)[0]

        return environments.mean_return(self.clock.job["task"], act, episodes=10, seed=int(self.due))


def microseconds_to_predict(model):
    observation, began = model.observation_space.sample(), time.perf_counter()
    for _ in range(2000):
        model.predict(observation, deterministic=True)
    return (time.perf_counter() - began) / 2000 * 1e6


def main():
    clock = Clock()
    job = clock.job
    torch.set_num_threads(1)
    model, checker = build(job["peer"], job["task"], job["seed"]), Checker(clock)
    model.learn(job.get("steps", 100_000 if job["task"] == "CartPole-v1" else 3_000_000), checker)
    more = {}
    if job.get("rate"):  # From the second round on, so that start-up and compilation are left out.
        (began, first), (ended, last) = checker.rounds[1], checker.rounds[-1]
        more = {"rate": (last - first) / (ended - began), "predict": microseconds_to_predict(model)}
    clock.report(**more, **({"return": checker.score()} if job.get("score") else {}))


if __name__ == "__main__":
    main()
