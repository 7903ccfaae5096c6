from examples import cartpole_dqn


def test_the_demo_learns(capsys):
    best, episode = cartpole_dqn.train(total_steps=15_000, seed=0)
    assert best > 60  # acting at random scores 22
    cartpole_dqn.compare_speed(episode)
    assert "plain NumPy" in capsys.readouterr().out
