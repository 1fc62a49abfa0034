"""The arguments of `observe`, and the names that a caller gives to its tickets and episodes."""

import json
import reprlib
import uuid
from typing import Any, NamedTuple

import numpy as np

from tfagents_lite.reading.reader import ArgumentReader

LONGEST_NAME = 256
NEEDS_EPISODE = "This agent has memory, so act needs episode=..., with a new name for each episode."
NEEDS_NEXT_MASK = (
    "observe needs next_action_mask here. This agent learns from the legal actions after each step, "
    "and only a later act with the same episode=... could show which are legal."
)


class Outcome(NamedTuple):
    reward: float
    terminated: bool
    truncated: bool
    successor: dict[str, Any]
    """Whichever are known of `next_observation` and `next_mask`, each as a batch of one."""


def read_outcome(
    reader: ArgumentReader, reward: Any, observation: Any, terminated: Any, truncated: Any, mask: Any
) -> Outcome:
    reward = reader.protocol.reward(reward, None)
    reader.protocol.listed_rewards([reward])
    terminated = reader.protocol.flag("terminated", terminated, None)
    truncated = reader.protocol.flag("truncated", truncated, None)
    if observation is None and not terminated:
        raise ValueError("observe needs next_observation, unless the step ended its episode: terminated=True.")
    if observation is None:
        return Outcome(reward, terminated, truncated, {})
    over = [0] if terminated or truncated else []
    arrays, _ = reader.observations(observation, only_one=True, over=over)
    successor = {"next_observation": reader.observation(arrays)}
    if mask is not None and truncated and reader.candidates and reader.mask_size:  # Its list may be empty.
        successor["next_mask"] = reader.legal_actions(arrays, reader.candidates.one_for_each(mask, 1), over)
    elif mask is not None and not terminated:
        successor["next_mask"] = reader.masks(arrays, mask, needed=True)
    elif reader.mask_size and not reader.asks_for_masks:
        successor["next_mask"] = reader.legal_actions(arrays, None, over=[0])
    return Outcome(reward, terminated, truncated, successor)


def as_text(role: str, name: Any) -> str:
    """A ticket or an episode's name. The number 7 is "7", as it is after a trip through a URL, and is not "007"."""
    if isinstance(name, tuple):
        text = json.dumps([as_text(role, part) for part in name], ensure_ascii=False)
    elif isinstance(name, str | int | np.integer | uuid.UUID) and not isinstance(name, bool):
        text = str(name)
    else:
        raise TypeError(f"{role} must be text, a whole number, a UUID or a tuple of those, not {reprlib.repr(name)}.")
    if not 0 < len(text) <= LONGEST_NAME:
        raise ValueError(f"{role} must have from 1 to {LONGEST_NAME} characters, not {len(text):,}.")
    return text


def taken_ticket(ticket: Any) -> ValueError:
    return ValueError(
        f"The ticket {ticket!r} was already given to a decision with another observation, mask or episode. "
        "Give each request a ticket of its own."
    )


def foreign_episode(name: str) -> ValueError:
    return ValueError(
        f"Another policy began the episode {name!r}, or a version that has left the server, and this one cannot use "
        "its memory: give the rest of the episode a new name."
    )


def reused_episode(name: Any) -> ValueError:
    return ValueError(
        f"This step ends the episode {name!r}, but act has been called with that name since, and so with the "
        "memory of the old episode: give each episode a new name."
    )
