"""Checks that an installed replaymem works, with only its required packages."""

import sys
from importlib.metadata import metadata
from pathlib import Path

import numpy as np

import replaymem
from replaymem.compat import replay_memory

package = Path(replaymem.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()
assert (package / "prefs/labelling/static/page.js").exists()
assert (package / "_core/api/memory.pyi").exists()

memory = replay_memory.ReplayMemory(4, (9,), 1)
memory.add_episode(np.zeros(9), [(1, 2, np.ones(9))])
assert memory.batch(3).state_2.sum() == 27

memory.buffer.save("buffer.npz")
assert replaymem.ReplayBuffer.load("buffer.npz").sample(3).next_obs.sum() == 27
# The README's first example, which the package's description repeats.
exec(metadata("replaymem")["Description"].split("```python\n")[1].split("```")[0])
assert len(replaymem.ReplayBuffer.load("buffer.npz")) == 1
print(f"replaymem {replaymem.__version__} works from {package} on NumPy {np.__version__}")
