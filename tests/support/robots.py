"""A small robot's demonstrations, in which each frame can be told from all the others."""

import numpy as np

import replaymem as rm

CAMERA, STATE = "observation.images.top", "observation.state"
LENGTHS, FPS = [7, 1, 12, 5], 10


def frame(number, size=(32, 48)):
    """Bars that spell a number, so that it survives any codec."""
    bars = np.where(number >> np.arange(6) & 1, 200, 40).repeat(-(-size[1] // 6))[: size[1]]
    return np.broadcast_to(bars[:, None] + [30, 0, -30], (*size, 3)).astype(np.uint8)


def numbers_in(frames):
    """Of frames whose channels are last."""
    frames = np.asarray(frames)
    middles = (np.arange(6) + 0.5) * -(-frames.shape[-2] // 6)
    return (frames[..., 0, middles.astype(int), 1] > 120) @ (1 << np.arange(6))


def demonstrations(lengths=LENGTHS, size=(32, 48), **options):
    """Row `n` shows `n`. Even episodes are terminated, and the others truncated."""
    obs = {STATE: rm.Field(3, "float32"), CAMERA: rm.Field((*size, 3), "uint8")}
    extras = {"task": rm.Text(), "grip": rm.Field((), "int16")}
    buffer = rm.ReplayBuffer(sum(lengths), obs, rm.Field(2, "float32"), extras=extras, **options)

    def seen(row):
        return {STATE: [row, -row, 0.5], CAMERA: frame(row, size)}

    for episode, length in enumerate(lengths):
        for step in range(length):
            row, is_last = len(buffer), step == length - 1
            ends = is_last and episode % 2 == 0, is_last and episode % 2 == 1
            extras = {"task": ["pick", "stack ✓"][episode % 2], "grip": -row}
            following = seen(row if is_last else row + 1)
            buffer.add(seen(row), [row, episode], row / 2, following, *ends, extras=extras)
    return buffer
