"""One run on an Atari game with sticky actions. A run that was cut off goes on from its checkpoint.

As a script, it trains a default agent of whichever tfagents_lite it imports, so an earlier commit can be measured too.
"""

import json
import sys
import time
from pathlib import Path

import keras

import tfagents_lite as rl

EPOCH, EPISODES = 50_000, 30


class Checkpoint(keras.callbacks.Callback):
    """Saves the agent and its curve after each epoch, and stops at a training score or after so many CPU seconds."""

    def __init__(self, folder, score, seconds):
        super().__init__()
        self.agent_path, self._curve_path = folder / "agent.keras", folder / "curve.json"
        self._score, self._seconds = score, seconds
        self.curve = json.loads(self._curve_path.read_text()) if self._curve_path.exists() else []
        """Env steps, the mean of the last 100 games, and CPU seconds since launch."""
        self._earlier_seconds = self.curve[-1][2] if self.curve else 0.0

    def is_over(self):
        return bool(self.curve) and (self.curve[-1][1] >= self._score or self.curve[-1][2] >= self._seconds)

    def on_epoch_end(self, epoch, logs):
        self.curve.append([logs["env_steps"], logs["episode_return"], self._earlier_seconds + time.process_time()])
        self.model.save(self.agent_path)
        self._curve_path.write_text(json.dumps(self.curve, default=float))
        self.model.stop_training = self.is_over()


def run(folder, game, seed, steps, agent="PPO", score=float("inf"), seconds=float("inf"), rnd=False):
    env, folder = f"ALE/{game}-v5", Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint = Checkpoint(folder, score, seconds)
    arguments = {"intrinsic": rl.RND()} if rnd else {}
    agent = rl.load(checkpoint.agent_path) if checkpoint.curve else getattr(rl, agent)(seed=seed, **arguments)
    if (left := steps - agent.env_steps) > 0 and not checkpoint.is_over():
        agent.fit(env, left, epochs=max(1, left // EPOCH), callbacks=[checkpoint], verbose=0)
    # The last weights, with sampled actions, as is usual on Atari: a greedy policy may never serve the next ball.
    returns = rl.load(checkpoint.agent_path).evaluate(env, EPISODES, seed=10_000, deterministic=False).returns
    return {"returns": [float(x) for x in returns], "curve": checkpoint.curve}


if __name__ == "__main__":
    print(json.dumps(run(**json.loads(sys.argv[1])), default=float))
