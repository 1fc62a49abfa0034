"""Reads format 1, in which Keras placed each tensor by class names, attribute names and position."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from tfagents_lite.core import spaces
from tfagents_lite.learning.learner import Learner
from tfagents_lite.learning.minimizer import Minimizer, build_optimizer
from tfagents_lite.models.normalization import FROZEN_COUNT, RunningMoments, WideNormalizer
from tfagents_lite.models.preprocessing import Preprocessor, is_bounded_image
from tfagents_lite.models.target_network import TargetNetwork
from tfagents_lite.saving.tensor_names import Names, snake_case

_LEARNERS = {
    "SimulatorLearner": "simulator_learner",
    "ImitationLearner": "imitation_learner",
    "PPOLearner": "ppo_learner",
    "A2CLearner": "a2c_learner",
    "TDLLearner": "tdl_learner",
    "SACLearner": "sac_learner",
    "QUOTALearner": "quota_learner",
    "QRDQNLearner": "qrdqn_learner",
    "SyncDQNLearner": "sync_dqn_learner",
    "QLearner": "q_learner",
}
# Applied in turn to a layer's name, with slashes for its dots, they give its folder in format 1.
_FOLDERS = [
    (r"^torso/", "policy/layers/"),
    (r"^transition_model", "transitions"),
    (r"^main_optimizer", "optimizer"),
    (r"^policy/layer_", "policy/head/dense_"),
    (r"/encoder/layer_", "/encoder/hidden/dense_"),
    (r"/layer_", "/layers/dense_"),
    (r"/norm_", "/layers/layer_norm_"),
    (r"/critic_", "/sequential_"),
    (r"/leaf_", "/moments/running_moments_"),
    (r"/image_", "/cnns/sequential_"),
    (r"/convolution_", "/layers/conv2d_"),
    (r"/features$", "/layers/dense"),
    (r"/head_", "/heads/cell_q_values_"),
    (r"/upsampling$", "/layers/conv2d_transpose"),
    (r"_0\b", ""),
]
# The order of the weights within any one folder. Those that are not here are newer than format 1.
_WEIGHTS = [
    *("kernel", "recurrent_kernel", "bias", "gain", "offset"),
    *("carried", "mean", "variance", "count", "std", "low", "high", "whole", "counts"),
    *("log_std", "value_scale", "epsilon", "noise_scale", "option_epsilon"),
    *("reward_kernel", "reward_bias", "discount_kernel", "discount_bias", "move_logits"),
    *("target_periods", "log_temperature", "prepared"),
]
# The order in which an optimiser or a target network had its weights, by the start of their names.
_TRAINED = ["log_temperature", "policy.log_std", "torso.trunk.", "torso.memory.", "policy.", "tasks.", ""]


class _Reader(keras.Layer):
    """Hands a function the arrays in the folder at which Keras comes across this layer."""

    def __init__(self, read: Callable[[list[np.ndarray]], None]) -> None:
        super().__init__(name="reader")
        self.load_own_variables = lambda store: read([store[str(index)][()] for index in range(len(store.keys()))])


def settings(settings_type: Any, build_config: dict[str, Any]) -> dict[str, Any]:
    """How an agent behaved, for the arguments that it may not have had yet."""
    rollout_size = 2048 if build_config.get("from_log") else settings_type.rollout_size
    unused = {"learning_rate_factor": 1.0, "normalize_rewards": False, "correlated_noise": False}
    return unused | {"rollout_size": rollout_size}


def readers(learner: Learner) -> dict[str, keras.Layer]:
    """For each folder of the file, the layer that is to load it. Keras goes through them in alphabetical order."""
    names, root = Names(learner), next(_LEARNERS[x.__name__] for x in type(learner).__mro__ if x.__name__ in _LEARNERS)
    found: dict[str, keras.Layer] = dict(names.user_parts)
    for path, layer in {"": learner, **names.layers, **dict.fromkeys(names.parts)}.items():
        if isinstance(layer, Minimizer):
            found[path] = _Reader(lambda arrays, x=layer: _read_optimizer(x, arrays, names, learner))  # type: ignore[misc]
        elif isinstance(layer, TargetNetwork):
            found[path] = _Reader(lambda arrays, x=layer: _read_target(x, arrays, names))  # type: ignore[misc]
        elif weights := [x for x in _weights_of(path, names) if _was_saved(x, path, learner)]:
            found[path] = _Reader(lambda arrays, x=weights, at=path: _assign(x, arrays, at))  # type: ignore[misc]
    for path, layer in names.layers.items():
        if isinstance(layer, RunningMoments):
            layer.least_std.assign(1e-6 if ".networks." in path else 1e-4)
        if isinstance(layer, WideNormalizer):
            layer.origin.assign(np.zeros(layer.origin.shape))
            layer.unit.assign(np.ones(layer.unit.shape))
    learner.policy.value_scale.assign(1.0)
    for name, value in names.added_in_format_3().items():
        names.variables[name].assign(value)
    for path, layer in names.layers.items():
        if isinstance(layer, Preprocessor):
            _keep_scaling_by_bounds(layer, path, found)
    folders = {f"layers/{root}/{_folder(path, learner)}".rstrip("/"): x for path, x in found.items()}
    return folders | {"~last": _Reader(lambda _: _fill_missing_averages(names))}


def replay_name(name: str) -> str:
    """The auxiliary tasks' replay had no prefix, as no agent had both kinds."""
    return name if "." in name else f"recent.{name}"


def _folder(path: str, learner: Learner) -> str:
    roles = dict(zip(("streams.extrinsic", "streams.intrinsic"), learner.streams.all, strict=False))
    roles |= {f"tasks.auxiliary_{index}": task for index, task in enumerate(learner.tasks.tasks)}
    role, rest = ".".join(path.split(".")[:2]), path.split(".")[2:]
    if role in roles:  # These went by their class, and a count of the earlier ones of that class.
        earlier = [type(roles[x]) for x in list(roles)[: list(roles).index(role)]].count(type(roles[role]))
        holder = "streams" if role.startswith("streams") else "tasks/tasks"
        start = f"{holder}/{snake_case(type(roles[role]))}" + (f"_{earlier}" if earlier else "")
        return start + _renamed("".join(f"/{part}" for part in rest))
    return _renamed(path.replace(".", "/"))


def _renamed(folder: str) -> str:
    for pattern, replacement in _FOLDERS:
        folder = re.sub(pattern, replacement, folder)
    return folder


def _weights_of(path: str, names: Names) -> list[keras.Variable]:
    return [names.variables[name] for x in _WEIGHTS if (name := f"{path}.{x}".lstrip(".")) in names.variables]


def _was_saved(weight: keras.Variable, path: str, learner: Learner) -> bool:
    return weight.name != "value_scale" or learner.on_policy


def _assign(variables: Sequence[Any], arrays: list[np.ndarray], where: str) -> None:
    if len(variables) != len(arrays):
        raise ValueError(f"The file has {len(arrays)} tensors for {where or 'the learner'}, not {len(variables)}.")
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)


def _as_trained(weights: Sequence[keras.Variable], names: Names) -> list[list[keras.Variable]]:
    """Format 1 left out the weights that were frozen at the first `fit`: those that are frozen now, or none."""
    ordered = sorted(weights, key=lambda x: [names.of(x).startswith(start) for start in _TRAINED].index(True))
    return [[x for x in ordered if x.trainable], ordered]


def _read_target(target: TargetNetwork, arrays: list[np.ndarray], names: Names) -> None:
    target.update()
    copies = {id(original): copy for original, copy in target.pairs()}
    learnable = [x for x in names.layers["main_optimizer"].learnable() if id(x) in copies]
    for originals in _as_trained(learnable, names):
        if len(originals) == len(arrays):
            return _assign([copies[id(x)] for x in originals], arrays, "the target network")
    warnings.warn("The saved target network does not fit the trainable weights, so it starts from them.", stacklevel=2)


def _read_optimizer(minimizer: Minimizer, arrays: list[np.ndarray], names: Names, learner: Learner) -> None:
    """Builds the optimiser again as it was then, to learn which position held which slot."""
    optimizer = minimizer.optimizer
    if not isinstance(learner.settings.optimizer, keras.optimizers.LossScaleOptimizer):
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    ours = {(id(minimizer.slots()[id(x)][0]), minimizer.slots()[id(x)][1]): x for x in _slots_in(minimizer)}
    for weights in filter(None, _as_trained(minimizer.learnable(), names)):
        then = type(optimizer).from_config(optimizer.get_config())
        slots = build_optimizer(then, weights)
        others = [x for x in optimizer.variables if id(x) not in minimizer.slots()]
        if len(then.variables) == len(arrays) == len(slots) + len(others):
            rest = iter(others)
            now = [ours[id(slots[id(x)][0]), slots[id(x)][1]] if id(x) in slots else next(rest) for x in then.variables]
            return _assign(now, arrays, "the optimiser")
    warnings.warn("The saved optimiser does not fit the trainable weights, so it starts anew.", stacklevel=2)


def _slots_in(minimizer: Minimizer) -> list[keras.Variable]:
    return [x for x in minimizer.optimizer.variables if id(x) in minimizer.slots()]


def _fill_missing_averages(names: Names) -> None:
    """A frozen weight had no moving average."""
    for minimizer in [x for x in names.layers.values() if isinstance(x, Minimizer)]:
        for slot in _slots_in(minimizer):
            weight, kind = minimizer.slots()[id(slot)]
            if kind == "average" and not np.any(slot):
                slot.assign(weight)


def _keep_scaling_by_bounds(preprocessor: Preprocessor, path: str, found: dict[str, keras.Layer]) -> None:
    """Every bounded screen was scaled by its bounds, and had no statistics. Frozen ones now do the same."""
    saved = 0
    for index, (leaf, moments) in enumerate(preprocessor.tracked()):
        reader = found.pop(f"{path}.leaf_{index}")
        if spaces.is_screen(leaf.space) and is_bounded_image(leaf.space):
            low, high = float(leaf.space.low.min()), float(leaf.space.high.max())
            values = (low, (high - low) ** 2, FROZEN_COUNT, 0) if high > low else (0, 1, FROZEN_COUNT, 0)
            assert isinstance(moments, RunningMoments)
            weights = moments.mean, moments.variance, moments.count, moments.least_std
            for weight, value in zip(weights, values, strict=True):
                weight.assign(np.full(weight.shape, value))
        else:
            found[f"{path}.leaf_{saved}"], saved = reader, saved + 1
