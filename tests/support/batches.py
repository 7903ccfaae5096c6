import numpy as np

from replaymem import Field, PrefDB, ReplayBuffer, ReplayMemory
from replaymem.training import Storage

from .buffer_model import leaves
from .helpers import numbered_episode


def every_kind():
    """A buffer of two nested steps, and a batch of each kind."""
    fields = {"pair": (Field((2,), "float32"), Field((), "uint8"))}, Field((), "int64")
    buffer = ReplayBuffer(9, *fields, extras={"cost": Field((), "float32")})
    buffer.add_episode(
        {"pair": (np.ones((3, 2)), [1, 2, 3])}, [0, 1], [0, 1], True, {"cost": [1, 2]}
    )
    memory, db, storage = ReplayMemory(9, (2,), 1), PrefDB(9), Storage("unused", 9, 1)
    memory.add_episode(*numbered_episode(0, 2))
    db.append([1, 2], [3], 1)
    storage.big_bag.append(([1, 2], [0.5, 0.5], 1))
    others = [buffer.sample_sequences(2, 2), memory.batch(2), db.sample(2), storage.sample(2)]
    return buffer, [buffer.sample(2), buffer.take([0, 1], [("obs", "pair"), "reward"]), *others]


def arrays_of(batch):
    return [leaf for leaf in leaves(batch.as_dict()) if leaf is not None]
