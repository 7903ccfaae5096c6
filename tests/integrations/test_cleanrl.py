"""CleanRL has no package to import. Its buffer is Stable-Baselines3's, so that is the judge."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from ..support.environments import Corridor, Echo, Wanderer
from ..support.helpers import assert_identical, run_python


@pytest.fixture
def ours(extra):
    extra("torch").set_num_threads(1)
    return extra("replaymem.integrations.cleanrl").ReplayBuffer


def steps(make, count, act):
    """As CleanRL's scripts make them: with true final states, and no word of a truncation."""
    envs = SyncVectorEnv([make] * count, autoreset_mode=AutoresetMode.SAME_STEP)
    obs, _ = envs.reset(seed=0)
    while True:
        returned, rewards, terminated, truncated, infos = envs.step(actions := act(obs))
        finals = returned.copy()
        for env in np.flatnonzero(terminated | truncated):
            finals[env] = infos["final_obs"][env]
        yield obs, finals, actions, rewards, terminated, infos
        obs = returned


@pytest.mark.parametrize("lean", [False, True])
def test_it_draws_the_stock_batches_past_the_wrap(ours, extra, lean):
    stock = extra("stable_baselines3.common.buffers").ReplayBuffer
    arguments = 50, Wanderer().observation_space, Wanderer().action_space, "cpu", 3
    both = [ours(*arguments, lean, False), stock(*arguments, False, False)]
    played = steps(lambda: Wanderer(reuse=False), 3, lambda obs: np.int64(obs[:, 0] > 0))
    for turn, step in zip(range(40), played, strict=False):
        batches = []
        for buffer in both:
            buffer.add(*step)
            np.random.seed(turn)
            batches.append(buffer.sample(16))
        assert len({(buffer.pos, buffer.full, buffer.size()) for buffer in both}) == 1
        for actual, wanted in zip(batches[0], batches[1][:5], strict=True):
            assert_identical(actual.numpy(), wanted.numpy())
    episodes = both[0].buffer.locate(both[0].buffer.ids())
    assert episodes.step.max() == 5  # none runs on through a truncation


def test_a_script_learns_from_it(ours, extra):
    torch, rng = extra("torch"), np.random.default_rng(0)
    torch.manual_seed(0)
    np.random.seed(0)
    q = torch.nn.Linear(6, 2, bias=False)
    optimizer = torch.optim.Adam(q.parameters(), 0.02)
    rb = ours(5000, Corridor.observation_space, Corridor.action_space, torch.device("cpu"), 4)
    for _, step in zip(
        range(600), steps(Corridor, 4, lambda _: rng.integers(2, size=4)), strict=False
    ):
        rb.add(*step)
        data = rb.sample(128)
        ahead = q(data.next_observations).detach().amax(1, keepdim=True)
        errors = q(data.observations).gather(1, data.actions) - data.rewards
        optimizer.zero_grad()
        (errors - 0.9 * (1 - data.dones) * ahead).square().mean().backward()
        optimizer.step()
    assert q.weight.argmax(0)[:5].tolist() == [1, 0, 0, 1, 0]


def test_atari_frames_are_stored_once_with_no_option(ours):
    frames = np.random.default_rng(0).integers(256, size=(104, 84, 84), dtype=np.uint8)
    rb = ours(100, spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(4), "cpu")
    for n in range(100):
        rb.add(frames[None, n : n + 4], frames[None, n + 1 : n + 5], [0], [0], [False], {})
    assert rb.buffer.nbytes < 1.1 * frames.nbytes


def test_it_does_not_import_stable_baselines3(ours):
    script = "import sys, replaymem.integrations.cleanrl; print('stable_baselines3' in sys.modules)"
    assert run_python(script) == "False\n"


def test_an_intervention_is_stored_in_place_of_the_policys_action(ours):
    rb = ours(99, Echo.observation_space, Echo.action_space, "cpu", 2)
    for _, step in zip(range(30), steps(Echo, 2, lambda _: np.ones((2, 1))), strict=False):
        rb.add(*step)
    batch = rb.sample(200)
    assert batch.actions.tolist() == batch.rewards.tolist() != [[1]] * 200
