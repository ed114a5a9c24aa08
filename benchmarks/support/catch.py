"""Catch, from pixels: move a paddle under a ball that falls at a slant. Its id is ENV_ID.

One frame does not show which way the ball is going, so a policy needs a history of two.
"""

import gymnasium as gym
import numpy as np

ENV_ID = "benchmarks.support.catch:Catch-v0"
ROWS, COLUMNS, CELL = 7, 7, 4


class Catch(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (ROWS * CELL, COLUMNS * CELL, 3), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.paddle = 0, COLUMNS // 2
        self.ball, self.slant = self.np_random.integers(COLUMNS), self.np_random.integers(-1, 2)
        return self._frame(), {}

    def step(self, action):
        self.paddle = np.clip(self.paddle + action - 1, 0, COLUMNS - 1)
        if not 0 <= self.ball + self.slant < COLUMNS:
            self.slant = -self.slant
        self.row, self.ball = self.row + 1, self.ball + self.slant
        has_landed = self.row == ROWS - 1
        return self._frame(), float(has_landed and self.ball == self.paddle), has_landed, False, {}

    def _frame(self):
        cells = np.zeros((ROWS, COLUMNS, 3), np.uint8)
        cells[self.row, self.ball, 0] = cells[-1, self.paddle, 2] = 255
        return cells.repeat(CELL, 0).repeat(CELL, 1)


gym.register("Catch-v0", Catch)
