import pytest

from examples import actor_learner, cartpole_dqn, hindsight_bits


def test_the_demo_learns(capsys):
    best, episode = cartpole_dqn.train(total_steps=15_000, seed=0)
    assert best > 60  # acting at random scores 22
    cartpole_dqn.compare_speed(episode)
    assert "plain NumPy" in capsys.readouterr().out


@pytest.mark.slow
def test_flipping_bits_is_learned_with_hindsight_and_not_without():
    assert hindsight_bits.train(bits=14, rounds=200, share=0.8) > 0.6
    assert hindsight_bits.train(bits=14, rounds=200, share=0) < 0.05


@pytest.mark.slow
def test_the_torch_dqn_learns(extra):
    extra("torch").set_num_threads(1)
    assert extra("examples.torch_dqn").train(steps=2000) > 60


@pytest.mark.slow
def test_fast_td3_learns(extra):
    extra("torch").set_num_threads(1)
    assert extra("examples.fast_td3").train() > 35  # doing nothing scores 7


@pytest.mark.slow
def test_the_robot_learns_from_corrections(extra, tmp_path):
    extra("av"), extra("pyarrow"), extra("torch").set_num_threads(1)
    imitated, *_, corrected = extra("examples.robot_imitation").train(tmp_path / "demonstrations")
    assert corrected > max(imitated, 0.6)


def test_sb3_trains_on_atari(extra):
    extra("cv2")
    model = extra("examples.sb3_atari").train(steps=300, buffer_size=1000)
    assert model._n_updates > 0
    assert model.replay_buffer.buffer.nbytes < 300 * 7500


@pytest.mark.slow
def test_pendulum_is_learned_from_simulated_votes_alone(extra, tmp_path):
    extra("stable_baselines3")
    example, plot = extra("examples.pendulum_preferences"), tmp_path / "plot.png"
    assert example.run(tmp_path / "study", plot=plot, rounds=12) > -600  # at random, -1,200
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.linux
def test_actors_feed_a_learner_through_shared_memory():
    assert 7 < actor_learner.on_shared_memory(actors=2, steps=200) < 10


def test_actors_add_over_a_link_and_get_the_learners_weights():
    buffer, used = actor_learner.over_a_link(actors=2, steps=1000)
    assert (buffer.stats()["silent_resets"], len(set(buffer.episodes().env))) == (0, 16)
    assert max(used) > 1
