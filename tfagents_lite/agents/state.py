"""What an agent has beside its weights, and how all of it goes into a Keras file and back."""

import dataclasses
import threading
import warnings
from typing import Any

import keras
import numpy as np

from tfagents_lite.agents import format_1, format_2, overrides
from tfagents_lite.agents.keeping import Keeper
from tfagents_lite.agents.naming import Names
from tfagents_lite.agents.parts import Parts
from tfagents_lite.agents.saving import FORMAT_VERSION, check_version
from tfagents_lite.context import Context
from tfagents_lite.learning.training import Training
from tfagents_lite.logs.columns import Columns
from tfagents_lite.runners.inference import Inference
from tfagents_lite.runners.monitor import EpisodeWindow
from tfagents_lite.runners.program import LocalProgram, LogProgram
from tfagents_lite.schedules import LEAST_BUDGET

_WEIGHTS, _REPLAY = "weights.", "replay."


@dataclasses.dataclass
class AgentState:
    """A plain object, so that Keras does not take what it holds for the agent's layers and weights."""

    arguments: dict[str, Any]
    """As the user gave them."""
    context: Context
    episodes: EpisodeWindow = dataclasses.field(default_factory=EpisodeWindow)
    parts: Parts = dataclasses.field(default_factory=Parts)
    training: Training | None = None
    inference: Inference | None = None
    program: LocalProgram | LogProgram | None = None
    keeper: Keeper | None = None
    columns: Columns | None = None
    """Of the table that it was built for, if any."""
    log_prints: list[str] = dataclasses.field(default_factory=list)
    """The fingerprint of each log that it has learnt from."""
    lacks_log: bool = False
    """Whether it was saved straight after a `fit` on a log, whose rows would have started its replay in an env."""
    log_defaults: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What its first log asks for."""
    updating: Any = dataclasses.field(default_factory=threading.RLock)
    """Held through an update in the background, so that a save does not catch half of one."""
    live: Any = None
    """Its open `online` loop."""
    warned: set[str] = dataclasses.field(default_factory=set)
    saves_replay: bool = False
    """Whether the replay goes among the weights, as it does for a copy of the agent."""
    saves_rows: bool = False
    """Whether the user's data that training needs goes among the weights."""
    config_version: int = FORMAT_VERSION
    left_to_keras: dict[str, keras.Layer] = dataclasses.field(default_factory=dict)
    """While a file is written or read: the layers that Keras is yet to go through, by their folder."""
    listing: list[str] | None = None
    """Their names, until Keras has asked for them."""

    def move_to_present_device(self) -> None:
        """An agent lives where it was built. Its counters, which have not moved yet, may have been made elsewhere."""
        earlier = self.context
        self.context, self.episodes = Context(int(earlier.key.numpy())), EpisodeWindow()
        self.context.budget.assign(earlier.budget)

    @property
    def device(self) -> str | None:
        return self.context.key.device if self.training else None

    def warn_once(self, problem: str) -> None:
        if problem not in self.warned:
            self.warned.add(problem)
            warnings.warn(problem, stacklevel=4)

    def write(self, store: Any) -> None:
        store["format_version"] = FORMAT_VERSION
        for name, variable in self._counters().items():
            store[name] = variable.numpy()
        if not self.training:
            self.left_to_keras = self._pretrained()
            return
        names = Names(self.training.learner)
        for name, variable in names.variables.items():
            store[_WEIGHTS + name] = variable.numpy()
        for name, array in (self.training.replay_arrays() if self.saves_replay else {}).items():
            store[_REPLAY + name] = np.asarray(array)
        self.left_to_keras = names.user_parts

    def read(self, store: Any) -> None:
        keys = list(store.keys())
        if not self._counters().keys() - {"budget"} <= set(keys):
            raise ValueError("These weights are not a tfagents_lite agent's.")
        version = int(store["format_version"][()]) if "format_version" in keys else 1
        check_version(version)
        if not self.training:
            self.left_to_keras = self._pretrained() if version > 1 else {}
        elif version == 1:
            self.left_to_keras = format_1.readers(self.training.learner)
        else:
            names = Names(self.training.learner)
            arrays = {x.removeprefix(_WEIGHTS): store[x][()] for x in keys if x.startswith(_WEIGHTS)}
            _read_named(names, (format_2.missing_weights(names) if version == 2 else {}) | arrays)
            self.left_to_keras = names.user_parts
        for name, variable in self._counters().items():
            variable.assign(store[name][()] if version > 1 or name != "budget" else LEAST_BUDGET)
        replay = {name.removeprefix(_REPLAY): store[name][()] for name in keys if name.startswith(_REPLAY)}
        if self.training and replay:
            self.training.restore_replay({format_1.replay_name(name): x for name, x in replay.items()})

    def _counters(self) -> dict[str, Any]:
        # Not weights, so that restoring the best weights does not turn back the clock.
        context, episodes = self.context, self.episodes
        clock = {"env_steps": context.env_steps, "draws": context.draws, "key": context.key, "budget": context.budget}
        return {**clock, "episode_count": episodes.count, "episodes": episodes.episodes}

    def _pretrained(self) -> dict[str, keras.Layer]:
        """Before the first `fit`, only an encoder or a cell that was built elsewhere has weights."""
        return {name: x for name in ("encoder", "memory") if getattr(x := self.arguments.get(name), "built", False)}


def _read_named(names: Names, arrays: dict[str, Any]) -> None:
    """All of them or none: a tensor that is missing, left over or of another shape is an error."""
    variables = {name: x for name, x in names.variables.items() if not overrides.starts_anew(name)}
    arrays = {name: x for name, x in arrays.items() if not overrides.starts_anew(name)}
    shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
    problems = [f"it lacks {name}" for name in shapes if name not in arrays]
    problems += [f"this agent has no {name}" for name in arrays if name not in shapes]
    problems += [
        f"{k} has shape {x.shape}, not {shapes[k]}" for k, x in arrays.items() if shapes.get(k, x.shape) != x.shape
    ]
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise ValueError(f"{overrides.MISFIT}: {'; '.join(problems[:3])}{more}.")
    for name, variable in variables.items():
        variable.assign(arrays[name])
    for layer in names.layers.values():
        if hasattr(layer, "finalize_state"):  # Keras's Normalization computes with a copy of its weights.
            layer.finalize_state()
