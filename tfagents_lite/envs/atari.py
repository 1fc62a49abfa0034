"""Atari ids as ale-py's native vector env."""

from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv

from tfagents_lite.spaces import EnvSpaces

ATARI_SPACES = EnvSpaces(gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(18))


def is_atari(spec: EnvSpec) -> bool:
    return str(spec.entry_point).startswith("ale_py.") and spec.kwargs.get("obs_type") != "ram"


def atari_env(spec: EnvSpec, num_envs: int, **overrides: Any) -> VectorEnv:
    """Four stacked 84x84 grey frames, every fourth frame, whole games, and the id's own sticky actions."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    kept = ("game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode")
    options = {name: spec.kwargs[name] for name in kept if name in spec.kwargs}
    # Rewards stay raw for the logs; `clip_rewards` clips them in the learner.
    options |= {"autoreset_mode": AutoresetMode.SAME_STEP, "reward_clipping": False}
    return AtariVectorEnv(num_envs=num_envs, **options | overrides)
