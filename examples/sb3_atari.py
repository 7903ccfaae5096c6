"""Stable-Baselines3's DQN on Atari, with a million steps in 7 GB instead of 56.

Needs stable-baselines3, ale-py and opencv-python-headless.
"""

import argparse

import ale_py
import gymnasium
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from replaymem.integrations import sb3


def train(steps, game="Pong", buffer_size=1_000_000):
    gymnasium.register_envs(ale_py)
    model = DQN(
        "CnnPolicy",
        VecFrameStack(make_atari_env(f"{game}NoFrameskip-v4", seed=0), n_stack=4),
        buffer_size=buffer_size,
        replay_buffer_class=sb3.ReplayBuffer,
        replay_buffer_kwargs={"frame_stack": 4},
        learning_starts=min(steps * 9 // 10, 100_000),
        target_update_interval=1000,
        exploration_final_eps=0.01,
        seed=0,
        verbose=1,
    )
    buffer = model.learn(steps).replay_buffer.buffer
    print(f"{len(buffer):,} transitions, in {buffer.nbytes / len(buffer):,.0f} bytes each")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--game", default="Pong")
    train(**vars(parser.parse_args()))
