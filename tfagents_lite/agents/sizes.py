"""Refuses absurd sizes by name, before TensorFlow aborts on them or the system ends the process."""

from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.learning.settings import ReplaySettings, Settings
from tfagents_lite.system import limits

MOST_UNITS = 2**14
"""In all the layers of one network together."""
MOST_MEMORY_UNITS = 2**12
MOST_UPDATE_EPOCHS = 10**4
MOST_BATCH_STEPS = 2**20
MOST_ROLLOUT_STEPS = 10**7
"""Over all envs."""


def check(settings: Settings, env_spaces: EnvSpaces, num_envs: int = 1) -> None:
    given = settings.as_dict()
    for name in ("hidden_units", "item_units", "discriminator_units"):
        limits.at_most(MOST_UNITS, f"The sum of {name}", sum(given.get(name, ())))
    limits.at_most(MOST_MEMORY_UNITS, "memory_units", settings.memory_units)
    limits.at_most(MOST_UPDATE_EPOCHS, "update_epochs", given.get("update_epochs", 0))

    def check_steps(most: int, name: str, steps: int) -> None:
        """Each step holds an observation and its successor."""
        limits.check_room(name, limits.at_most(most, name, steps), 2 * spaces.bytes_of(env_spaces.observation))

    check_steps(MOST_ROLLOUT_STEPS, "rollout_steps * num_envs", (settings.rollout_steps or 0) * num_envs)
    check_steps(MOST_BATCH_STEPS, "The auxiliary tasks' batch_size", sum(x.batch_size for x in settings.auxiliary))
    if isinstance(settings, ReplaySettings):  # Otherwise a batch is at most the rollout.
        check_steps(MOST_BATCH_STEPS, "batch_size", settings.batch_size)
