"""Double DQN in PyTorch, with priorities and 3-step returns, on a vector of CartPoles.

Needs torch and gymnasium.
"""

import argparse
import copy

import gymnasium
import numpy as np
import torch
from torch import nn
from tqdm import trange

import replaymem as rm
from replaymem.integrations.gymnasium import Record

ENVS, GAMMA, WARM_UP = 8, 0.99, 100


def train(steps, seed=0):
    """Returns the best mean return of 20 episodes running."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    envs = gymnasium.make_vec("CartPole-v1", num_envs=ENVS)
    buffer = rm.ReplayBuffer.for_env(envs, 50_000, alpha=0.6, seed=seed)
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(Record(envs, buffer), 20)

    online = nn.Sequential(
        nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    )
    target, optimizer = copy.deepcopy(online), torch.optim.Adam(online.parameters(), 1e-3)

    obs, _ = envs.reset(seed=seed)
    best, progress = 0.0, trange(steps, unit="step", disable=None)
    for step in progress:
        with torch.no_grad():
            greedy = online(torch.as_tensor(obs)).argmax(1).numpy()
        explore = rng.random(ENVS) < max(0.02, 1 - step / 1000)
        obs, *_ = envs.step(np.where(explore, rng.integers(2, size=ENVS), greedy))
        if step < WARM_UP:
            continue

        batch = buffer.sample(128, n_step=3, gamma=GAMMA, beta=0.4 + 0.6 * step / steps).torch()
        with torch.no_grad():
            choice = online(batch.next_obs).argmax(1, keepdim=True)
            goal = batch.reward + batch.discount * target(batch.next_obs).gather(1, choice)[:, 0]
        value = online(batch.obs).gather(1, batch.action[:, None])[:, 0]
        losses = nn.functional.smooth_l1_loss(value, goal, reduction="none")
        optimizer.zero_grad()
        (batch.weight * losses).mean().backward()
        optimizer.step()
        buffer.update_priorities(batch.ids, (value - goal).detach().abs() + 1e-3)

        if step % 100 == 0:
            target.load_state_dict(online.state_dict())
            best = max(best, np.mean(envs.return_queue))
            progress.set_postfix(recent=np.mean(envs.return_queue), best=best)
    return best


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000, help="of all environments at once")
    print(f"best mean return of 20 episodes: {train(parser.parse_args().steps):.0f}")
