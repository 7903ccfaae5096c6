"""Learns Pendulum's reward from preferences: record, clips, votes, a model, and relabelling.

The votes come from a simulated crowd, or with --label from you. Needs gymnasium and matplotlib.
"""

import argparse
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
from matplotlib.figure import Figure

import replaymem as rm
from replaymem import prefs
from replaymem.integrations.gymnasium import Record

CLIPS, LENGTH, PAIRS = 500, 25, 1000


def record(steps, seed):
    env = gymnasium.make("Pendulum-v1")
    env = Record(env, rm.ReplayBuffer.for_env(env, steps, seed=seed))
    env.reset(seed=seed)
    env.action_space.seed(seed)
    for _ in range(steps):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
    return env.buffer


def draw(obs, size=96):
    """Pictures of the pendulum, from the cosine and sine of its angle."""
    up, across = np.meshgrid(*[np.linspace(1.25, -1.25, size, dtype=np.float32)] * 2, indexing="ij")
    cos, sin = obs[:, 0, None, None], obs[:, 1, None, None]
    along = np.clip(up * cos + across * sin, 0, 1)
    frames = np.full((len(obs), size, size, 3), 245, np.uint8)
    frames[np.hypot(up - along * cos, across - along * sin) < 0.1] = 204, 77, 77
    frames[:, np.hypot(up, across) < 0.05] = 30
    return frames


class RewardModel:
    """Linear in smooth random features of the observation and the action."""

    def __init__(self, rng, width=128):
        self.projection = rng.normal(size=(4, width)) * [[0.7], [0.7], [0.1], [0.1]]
        self.phase, self.weights = rng.uniform(0, 2 * np.pi, width), np.zeros(width)

    def features(self, obs, action):
        return np.cos(np.concatenate([obs, action], axis=-1) @ self.projection + self.phase)

    def __call__(self, batch):
        return self.features(batch.obs, batch.action) @ self.weights

    def gaps(self, db):
        """How much more of each feature the left clips have, and the soft labels."""
        batch = next(db.epoch(len(db), shuffle=False))
        left, right = (
            self.features(side["obs"][:, :-1], side["action"]).mean(axis=1)
            for side in [batch.left, batch.right]
        )
        return left - right, batch.label

    def fit(self, db, penalty=1.0):
        """Newton's method on the Bradley-Terry loss."""
        gaps, label = self.gaps(db)
        for _ in range(15):
            chance = (1 + np.tanh(gaps @ self.weights / 2)) / 2
            slope = gaps.T @ (chance - label) + penalty * self.weights
            curve = (gaps.T * chance * (1 - chance)) @ gaps + penalty * np.eye(len(slope))
            self.weights -= np.linalg.solve(curve, slope)


def run(path, crowd="noisy", seed=0, plot=None):
    """Returns the correlation of learned and true reward, on steps from other episodes."""
    rng, buffer, study = np.random.default_rng(seed), record(20_000, seed), prefs.Study(path)
    if not len(study.clip_ids()):
        clips = buffer.sample_sequences(CLIPS, LENGTH)
        ids = study.add_clips(clips, map(draw, clips.obs) if crowd == "you" else None)
        study.add_queries(ids[prefs.draw_pairs(CLIPS, PAIRS, seed=rng)])

    if crowd == "you":
        from replaymem.prefs.labelling import serve

        serve(study, port=0, instructions="Which pendulum stays nearer to upright?", fps=20)
    elif crowd == "clean":
        study.simulate()
    else:
        study.simulate(prefs.Crowd.from_beta(2, 2, 50, seed=rng), votes_per_query=5, seed=rng)

    train, validation = study.pref_dbs(validation=0.1, simulated=crowd != "you")
    if not len(train):
        raise SystemExit("There are too few votes to learn from.")
    model = RewardModel(rng)
    model.fit(train)
    if len(validation):
        gaps, label = model.gaps(validation)
        agreement = np.mean((gaps @ model.weights > 0) == (label > 0.5))
        print(f"The model agrees with {agreement:.0%} of {len(validation)} held-out pairs.")

    held_out = record(4000, seed + 1000)
    true = held_out.get(held_out.ids()).reward
    held_out.relabel(model)
    learned = held_out.get(held_out.ids()).reward
    correlation = np.corrcoef(true, learned)[0, 1]
    if plot:
        axes = Figure(layout="constrained").subplots()
        axes.plot(true, learned, ".", alpha=0.3)
        axes.set(xlabel="true reward", ylabel="learned reward")
        axes.set_title(f"Held-out steps of Pendulum: correlation {correlation:.3f}")
        axes.figure.savefig(plot)
    return correlation


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--label", metavar="STUDY", help="label this study yourself, until Ctrl-C")
    parser.add_argument("--clean", action="store_true", help="simulate votes with no mistakes")
    parser.add_argument("--plot", default="pendulum_reward.png")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    crowd = "you" if options.label else "clean" if options.clean else "noisy"
    with tempfile.TemporaryDirectory() as folder:
        path = options.label or Path(folder, "study.db")
        correlation = run(path, crowd, options.seed, options.plot)
    print(f"Learned and true reward correlate at {correlation:.3f}; see {options.plot}.")


if __name__ == "__main__":
    main()
