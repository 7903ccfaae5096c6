import numpy as np

from replaymem.prefs import Study


def clip(number, steps=4):
    """Its reward is its number."""
    obs = np.full((steps + 1, 2), number, np.float32)
    return {"obs": obs, "action": np.zeros(steps, int), "reward": np.full(steps, float(number))}


def frames(number, steps=6):
    """Red gives the clip's number, and green the frame's."""
    pictures = np.zeros((steps, 8, 12, 3), np.uint8)
    pictures[..., 0], pictures[..., 1] = number, np.arange(steps)[:, None, None]
    return pictures


def make_study(path, clips=4):
    """The clips c1, c2 and so on, with a query on every pair."""
    study, numbers = Study(path), range(1, clips + 1)
    ids = study.add_clips(map(clip, numbers), map(frames, numbers))
    study.add_queries(ids[np.transpose(np.triu_indices(clips, 1))])
    return study
