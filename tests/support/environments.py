"""Small environments whose observations say exactly where they came from."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Wanderer(gymnasium.Env):
    """Ends at random, in either way, and writes every observation into the same array."""

    def __init__(self, nested=False, reuse=True):
        self.nested, self.reuse, self.position = nested, reuse, np.zeros(2, np.float32)
        box = spaces.Box(-np.inf, np.inf, (2,), np.float32)
        pair = spaces.Tuple([spaces.Discrete(100), spaces.MultiBinary(2)])
        self.observation_space = spaces.Dict(position=box, pair=pair) if nested else box
        self.action_space = spaces.Discrete(3)

    def _observe(self):
        position = self.position if self.reuse else self.position.copy()
        if not self.nested:
            return position
        return {"position": position, "pair": (self.steps, (position > 0).astype(np.int8))}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.position[:] = 0, self.np_random.normal(size=2)
        return self._observe(), {"steps": 0}

    def step(self, action):
        self.steps += 1
        self.position += self.np_random.normal(size=2).astype(np.float32) + action - 1
        terminated, truncated = bool(self.np_random.random() < 0.15), self.steps == 6
        reward = float(self.position[0]) / 3
        return self._observe(), reward, terminated, truncated, {"steps": self.steps}


class Corridor(gymnasium.Env):
    """Each of five doors opens to one action in two. A wrong one ends it, and the last pays 1."""

    observation_space, action_space = spaces.Box(0, 1, (6,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.door = 0
        return np.eye(6, dtype=np.float32)[0], {}

    def step(self, action):
        opens = bool(action == [1, 0, 0, 1, 0][self.door])
        self.door += opens
        is_out = self.door == 5
        return np.eye(6, dtype=np.float32)[self.door], float(is_out), is_out or not opens, False, {}


class Echo(gymnasium.Env):
    """Pays the action that it executes. A person replaces about half of them, and reports that."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Box(0, 4, (1,))

    def __init__(self, style="HIL-SERL"):
        self.style = style

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        intervenes = bool(self.np_random.random() < 0.5)
        own = self.np_random.integers(2, 5, 1).astype(np.float32)
        info = {
            "HIL-SERL": {"intervene_action": own} if intervenes else {},
            "None": {"intervene_action": own if intervenes else None},
            "flagged": {"intervene_action": own, "intervene_flag": intervenes},
            "LeRobot": {"teleop_action": own, "is_intervention": intervenes},
            "older LeRobot": {"action_intervention": own, "is_intervention": intervenes},
        }[self.style]
        executed = float((own if intervenes else action)[0])
        return np.float32([self.steps]), executed, self.steps == 3, False, info
