"""The name under which each of a learner's tensors is saved, such as `policy.actor.layer_0.kernel`.

A name is the path of the layers' own names, so it does not depend on classes, attributes or the order of
`add_weight` calls. Only a layer or weight that was given no name goes by its position among its like.
"""

import re
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from tfagents_lite.learning.learner import Learner
from tfagents_lite.learning.minimizer import Minimizer
from tfagents_lite.models.normalization import NormalizerPart
from tfagents_lite.models.preprocessing import JOINT, Preprocessor
from tfagents_lite.models.target_network import TargetNetwork
from tfagents_lite.saving import overrides
from tfagents_lite.system import private

_ADDED_IN_FORMAT_3 = re.compile(
    r".*\.(heavy_tailed|squashes|value_offset|support\.log_stretch)"
    r"|streams\.extrinsic\.(constant|ending_share|awaits_review|bounds\..*)"
)


class Names:
    """
    Attributes:
        variables: by name, all that is saved by name: weights, their copies in target networks, and optimisers' state.
        layers: every layer, by name.
        parts: the names that stand for some columns of a layer.
        user_parts: by name, the encoder, cell, stream and tasks that are the user's. Keras saves those itself,
            since they can hold more than weights, such as a vocabulary.
    """

    def __init__(self, learner: Learner) -> None:
        self.variables: dict[str, Any] = {}
        self.layers: dict[str, keras.Layer] = {}
        self.parts: list[str] = []
        self.user_parts: dict[str, keras.Layer] = {}
        self._of: dict[int, str] = {}
        settings, torso = learner.settings.given, learner.torso
        roles = {"encoder": torso.encoded_by.encoder, "cell": torso.memory and torso.memory.cell}
        roles |= dict(zip(learner.streams.names, learner.streams.all, strict=True))
        roles |= {f"auxiliary_{index}": task for index, task in enumerate(learner.tasks.tasks)}
        self._roles = {id(layer): role for role, layer in roles.items() if layer}
        given = [settings.encoder, settings.memory, *settings.further_streams, *settings.auxiliary]
        self._users = {id(x) for x in given if not type(x).__module__.startswith("tfagents_lite.")}
        self._add_layer(learner, "", by_name=True)
        for path, layer in self.layers.items():
            if isinstance(layer, TargetNetwork):
                self.variables |= {f"{path}.{self.of(original)}": copy for original, copy in layer.pairs()}
        for path, layer in {"learner": learner, **self.layers}.items():
            for attribute, value in vars(layer).items():
                if isinstance(value, keras.Optimizer):
                    self._add_optimizer(value, layer, path if isinstance(layer, Minimizer) else f"{path}.{attribute}")

    def of(self, weight: keras.Variable) -> str:
        return self._of[id(weight)]

    def added_in_format_3(self) -> dict[str, Any]:
        """Values for the weights that no earlier file has. Each is made so that 0 gives the earlier behaviour."""
        return {name: np.zeros(x.shape) for name, x in self.variables.items() if _ADDED_IN_FORMAT_3.fullmatch(name)}

    def assign(self, arrays: dict[str, Any]) -> None:
        """All of them or none: a tensor that is missing, left over or of another shape is an error."""
        variables = {name: x for name, x in self.variables.items() if not overrides.starts_anew(name)}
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
        for layer in self.layers.values():
            if hasattr(layer, "finalize_state"):  # Keras's Normalization computes with a copy of its weights.
                layer.finalize_state()

    def _add_layer(self, layer: keras.Layer, prefix: str, by_name: bool) -> None:
        weights = [] if isinstance(layer, TargetNetwork) else private.own_weights(layer)
        weights = [x for x in weights if id(x) not in self._of]
        for name, weight in zip(_numbered(_plain(x.name, "variable") for x in weights), weights, strict=True):
            self._of[id(weight)] = prefix + name
            if by_name:
                self.variables[prefix + name] = weight
        children = [x for x in private.children(layer) if id(x) not in self._of]
        if isinstance(layer, Preprocessor) and by_name:
            self._add_shared_statistics(layer, prefix)
        names = _numbered(self._roles.get(id(x)) or _plain(x.name, snake_case(type(x))) for x in children)
        self._of |= {id(child): prefix + name for name, child in zip(names, children, strict=True)}
        for name, child in zip(names, children, strict=True):
            is_users = id(child) in self._users
            is_shared = isinstance(layer, Preprocessor) and name.startswith(JOINT)
            if by_name:
                (self.user_parts if is_users else self.layers)[prefix + name] = child
            self._add_layer(child, f"{prefix}{name}.", by_name and not is_users and not is_shared)

    def _add_shared_statistics(self, preprocessor: Preprocessor, prefix: str) -> None:
        """Each leaf's are saved under its own name, whether or not it shares their weights."""
        for index, (_, moments) in enumerate(preprocessor.tracked()):
            if isinstance(moments, NormalizerPart):
                self.parts.append(path := f"{prefix}leaf_{index}")
                self.variables |= {f"{path}.{name}": weight for name, weight in moments.weights.items()}

    def _add_optimizer(self, optimizer: keras.Optimizer, holder: keras.Layer, path: str) -> None:
        slots = holder.slots() if isinstance(holder, Minimizer) else {}

        def name(variable: keras.Variable) -> str:
            if id(variable) in slots:
                weight, kind = slots[id(variable)]
                return f"{self.of(weight)}.{kind}"
            return variable.name if variable.name in ("iteration", "learning_rate") else "state"

        pairs = zip(_numbered(map(name, optimizer.variables)), optimizer.variables, strict=True)
        self.variables |= {f"{path}.{name}": variable for name, variable in pairs}


def snake_case(kind: Any) -> str:
    """As Keras names a layer after its class."""
    words = re.sub(r"(.)([A-Z][a-z]+)", r"\1_\2", re.sub(r"\W+", "", kind.__name__))
    return re.sub(r"([a-z])([A-Z])", r"\1_\2", words).lower()


def _plain(name: str, automatic: str) -> str:
    """Without the number that Keras adds to an automatic name, which counts all such objects in the process."""
    return automatic if re.fullmatch(rf"{automatic}(_\d+)?", name) else name


def _numbered(names: Iterable[str]) -> list[str]:
    """The second of a name gets `#1`, and so on."""
    counts: dict[str, int] = {}
    unique = []
    for name in names:
        unique.append(f"{name}#{counts[name]}" if name in counts else name)
        counts[name] = counts.get(name, 0) + 1
    return unique
