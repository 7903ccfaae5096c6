"""PEBBLE (Lee, Smith and Abbeel, 2021): SAC learns Pendulum from preferences, and no reward.

Each round collects steps, asks about pairs of clips, fits a reward, relabels the buffer and
trains. The votes come from a simulated crowd, or with --label from you. It needs
Stable-Baselines3 and matplotlib.
"""

import argparse
import tempfile
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from tqdm import trange

import replaymem as rm
from replaymem import prefs
from replaymem.integrations import sb3
from replaymem.integrations.torch import preference_loss

ROUNDS, STEPS, LENGTH, PAIRS, FITS, UPDATES = 20, 600, 15, 40, 100, 500


def pebble(agent, model, study, ask, rounds):
    buffer = agent.replay_buffer.buffer
    for _ in trange(rounds, disable=None):
        agent.learn(STEPS, reset_num_timesteps=False)  # it only collects
        clips = buffer.sample_sequences(2 * PAIRS, LENGTH)
        ids = study.add_clips(clips, map(draw, clips.obs))
        study.add_queries(ids[prefs.choose_pairs(model.returns(clips), PAIRS)])
        ask(study)
        train, _ = study.pref_dbs(validation=0)
        for _ in range(FITS):
            model.descend(preference_loss(model, train.sample(64)))
        buffer.relabel(model.rewards)
        agent.train(UPDATES, batch_size=128)
        yield


class HideReward(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, 0.0, terminated, truncated, info | {"true_reward": reward}


class RewardModel(torch.nn.Module):
    """Three small networks, whose disagreement says which pairs are worth asking about."""

    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.members = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 64), nn.SiLU(), nn.Linear(64, 1)) for _ in range(3)
        )
        self.optimizer = torch.optim.AdamW(self.parameters(), 1e-2)

    def forward(self, obs, action):
        inputs = torch.cat([obs / torch.tensor([1, 1, 4]), action], -1)
        return torch.stack([member(inputs)[..., 0] for member in self.members]).tanh()

    def descend(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    @torch.no_grad()
    def returns(self, clips):
        clips = clips.torch()
        return self(clips.obs[:, :-1], clips.action).sum(-1).numpy()

    @torch.no_grad()
    def rewards(self, steps):
        steps = steps.torch()
        return self(steps.obs, steps.action).mean(0).numpy()


def draw(obs, size=64):
    """Pictures of the pendulum, from the cosine and sine of its angle."""
    up, across = np.meshgrid(*[np.linspace(1.25, -1.25, size, dtype=np.float32)] * 2, indexing="ij")
    cos, sin = obs[:, 0, None, None], obs[:, 1, None, None]
    along = np.clip(up * cos + across * sin, 0, 1)
    frames = np.full((len(obs), size, size, 3), 245, np.uint8)
    frames[np.hypot(up - along * cos, across - along * sin) < 0.1] = 204, 77, 77
    frames[:, np.hypot(up, across) < 0.05] = 30
    return frames


def asker(crowd, study, seed):
    """A function that returns once every pair has its votes."""
    if crowd == "clean":
        return lambda study: study.simulate(reward="true_reward")
    if crowd == "noisy":
        workers = prefs.Crowd.from_beta(7, 3, 20, seed=seed)
        return lambda study: study.simulate(workers, votes_per_query=5, reward="true_reward")

    from replaymem.prefs.labelling import serve

    def wait_for_votes(study):
        while len(set(study.votes().query)) < len(study.queries().query):
            time.sleep(1)

    options = {"port": 0, "instructions": "Which pendulum stays nearer to upright?", "fps": 20}
    threading.Thread(target=serve, args=[study], kwargs=options, daemon=True).start()
    return wait_for_votes


def run(path, crowd="noisy", seed=0, plot=None, rounds=ROUNDS):
    """Returns the agent's mean true return over 20 episodes."""
    torch.set_num_threads(1)
    agent = SAC(
        "MlpPolicy",
        HideReward(gymnasium.make("Pendulum-v1")),
        learning_rate=2e-3,
        buffer_size=rounds * STEPS,
        learning_starts=STEPS,
        gamma=0.98,
        tau=0.02,
        gradient_steps=0,
        replay_buffer_class=sb3.ReplayBuffer,
        replay_buffer_kwargs={"extras": {"true_reward": rm.Field((), "float32")}},
        policy_kwargs={"net_arch": [64, 64]},
        seed=seed,
    )
    agent.replay_buffer.buffer.seed(seed)
    study, judge = prefs.Study(path), Monitor(gymnasium.make("Pendulum-v1"))
    judge.reset(seed=seed + 1000)
    loop = pebble(agent, RewardModel(), study, asker(crowd, study, seed), rounds)
    curve = [evaluate_policy(agent, judge, 2)[0] for _ in loop]
    if plot:
        axes = Figure(layout="constrained").subplots()
        axes.plot(PAIRS * np.arange(1, rounds + 1), curve)
        axes.set(xlabel="pairs asked about", ylabel="true return")
        axes.figure.savefig(plot)
    return evaluate_policy(agent, judge, 20)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--label", metavar="STUDY", help="vote yourself, and keep the votes here")
    parser.add_argument("--clean", action="store_true", help="simulate votes with no mistakes")
    parser.add_argument("--plot", default="pendulum_reward.png")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    crowd = "you" if options.label else "clean" if options.clean else "noisy"
    with tempfile.TemporaryDirectory() as folder:
        path = options.label or Path(folder, "study.db")
        score = run(path, crowd, options.seed, options.plot)
    print(f"The true return is {score:.0f}; acting at random gets -1,200. See {options.plot}.")


if __name__ == "__main__":
    main()
