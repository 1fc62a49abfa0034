"""The agents that pin a saved format: one of each kind, and of each part that has weights.

`python tests/pinned.py FOLDER [CASE ...]` writes them, each beside a record of its tensors and outputs. Run it
once for a new format. Later it may add new cases to that folder, but it never writes a file again.
"""

import hashlib
import json
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import h5py
import keras
import numpy as np
import tensorflow as tf
from catalog import small, takes
from gymnasium.spaces import Box, Dict, Discrete
from list_envs import History, Neighbour, Shelf
from probes import AnySpaces, Masked

import tfagents_lite as rl

VECTOR, TORQUE = Box(2, 5, (3,)), Box(-2, 2, (2,))
PICTURES = Dict(left=Box(0, 255, (5, 5, 1), np.uint8), right=Box(0, 1, (5, 5, 1)), dial=VECTOR, knob=VECTOR)


@keras.saving.register_keras_serializable("pinned")
class Surprise(rl.RewardStream):
    """A user's stream, with a network and an optimiser of its own."""

    def setup(self, env_spaces):
        self.guess = keras.layers.Dense(3)
        self.guess.build((None, 3))
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)
        self.optimizer = keras.optimizers.Adam()
        self.optimizer.build(self.guess.trainable_weights)

    def rewards(self, trajectory):
        with tf.GradientTape() as tape:
            errors = tf.reduce_mean(
                tf.square(self.guess(trajectory.observation) - tf.cast(trajectory.next_observation, tf.float32)), -1
            )
        self.optimizer.apply(tape.gradient(errors, self.guess.trainable_weights))
        self.calls.assign_add(1.0)
        return errors


@keras.saving.register_keras_serializable("pinned")
class PredictEnding(rl.AuxiliaryTask):
    def setup(self, policy):
        self.head = keras.layers.Dense(1)
        self.head.build((None, policy.feature_size))

    def loss(self, policy, trajectory):
        ends = tf.cast(rl.fold_batch(trajectory.terminated), tf.float32)
        return tf.reduce_mean(tf.square(self.head(policy.unroll(trajectory.inputs))[:, 0] - ends))


@keras.saving.register_keras_serializable("pinned")
class OwnRND(rl.RND):
    """Keras saves a user's subclass, with our layers inside it, by their classes and positions."""


def own_encoder():
    """Adapted statistics, a frozen layer and batch normalisation."""
    scaling = keras.layers.Normalization()
    scaling.adapt(np.random.default_rng(0).normal(3, 2, (50, 3)))
    frozen = keras.layers.Dense(4, trainable=False)
    layers = [scaling, frozen, keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dense(4, "tanh")]
    return keras.Sequential([keras.Input((3,)), *layers])


def env(observations=VECTOR, actions=None):
    def reward(action):
        return float(np.sum(action)) - 1

    return lambda: gym.wrappers.TimeLimit(AnySpaces(observations, actions or Discrete(3), 6, reward), 7)


class Costly(gym.Wrapper):
    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, info | {"cost": float(np.sum(action))}


def sgd():
    return keras.optimizers.SGD(0.01)  # It has no slots, which keeps a CNN's file small.


def rnd():
    return rl.RND(warmup_steps=0)


# The file's name -> the agent's name, its env, and a function that gives its arguments.
CASES = {
    "a2c-time": ("A2C", env(actions=TORQUE), lambda: {"append_time": True, "returns": "monte_carlo"}),
    "ppo-lstm": (
        "PPO",
        Masked,
        lambda: {"memory": "lstm", "memory_units": 4, "previous_action_reward": True, "action_mask": True},
    ),
    "ppo-own-rnd": (
        "PPO",
        env(Dict(narrow=VECTOR, wide=Box(2, 5, (2,), np.float64))),
        lambda: {"intrinsic": OwnRND(warmup_steps=0), "optimizer": sgd()},
    ),
    "ppo-pictures": ("PPO", env(PICTURES), lambda: {"optimizer": sgd()}),
    "ppo-own-parts": (
        "PPO",
        env(),
        lambda: {
            "encoder": own_encoder(),
            "intrinsic": Surprise(),
            "auxiliary": [rl.ValueReplay(), PredictEnding(), PredictEnding()],
            "auxiliary_replay": 64,
            "optimizer": keras.optimizers.RMSprop(0.01, momentum=0.5, centered=True, use_ema=True),
        },
    ),
    "unreal-screen": (
        "UNREAL",
        env(Box(0, 255, (120, 120, 1), np.uint8)),
        lambda: {"auxiliary": [rl.PixelControl(cell_size=15)], "auxiliary_replay": 8, "optimizer": sgd()},
    ),
    "unreal-pixels": (
        "UNREAL",
        env(Dict(fine=Box(0, 1, (9, 9, 1)), coarse=Box(0, 1, (5, 5, 1)))),
        lambda: {"auxiliary": [rl.PixelControl(), rl.ValueReplay()], "auxiliary_replay": 32, "optimizer": sgd()},
    ),
    "randal": (
        "RANDAL",
        env(),
        lambda: {"auxiliary": [rl.PixelControl(), rl.RewardPrediction()], "auxiliary_replay": 64},
    ),
    "tdl": ("TDL", env(actions=TORQUE), dict),
    "dqn-noise": (
        "DQN",
        env(),
        lambda: {"prioritized": True, "exploration": rl.ParameterNoise(), "hidden_units": (4, 4)},
    ),
    "dqn-screen": ("DQN", env(Box(0, 255, (2, 36, 36), np.uint8)), lambda: {"replay_capacity": 16, "optimizer": sgd()}),
    "dqn-own-encoder": ("DQN", env(), lambda: {"encoder": own_encoder(), "hidden_units": (), "layer_norm": True}),
    "dqn-planner": ("DQN", env(Box(0, 1, (5, 5, 3))), lambda: {"encoder": rl.models.ValueIteration(3)}),
    "qrdqn": ("QRDQN", env(), lambda: {"quantiles": 3, "dueling": False, "layer_norm": False}),
    "quota": ("QUOTA", env(), lambda: {"quantiles": 4, "options": 2}),
    "sync-dqn": ("SyncDQN", env(), lambda: {"prioritized": True, "target_update_every": None}),
    "sac": ("SAC", env(actions=TORQUE), dict),
    "sac-own-encoder": ("SAC", env(actions=TORQUE), lambda: {"encoder": own_encoder(), "entropy_weight": 0.1}),
    "td3-gru": (
        "TD3",
        env(Box(2, 5, (3,), np.float64), TORQUE),
        lambda: {"memory": "gru", "memory_units": 4, "sequence_steps": 4, "prioritized": True, "intrinsic": Surprise()},
    ),
    "rainbow": (
        "Rainbow",
        env(),
        lambda: {"atoms": 3, "hidden_units": (4,), "auxiliary": [rl.ValueReplay()], "auxiliary_replay": 64},
    ),
    "tqc": ("TQC", env(actions=TORQUE), lambda: {"quantiles": 3, "hidden_units": (4,)}),
    "xqc-limits": (
        "XQC",
        lambda: Costly(env(actions=TORQUE)()),
        lambda: {"atoms": 3, "hidden_units": (4,), "actor_units": (4,), "constraints": {"cost": rl.AtLeast(1, "mean")}},
    ),
    "ppo-rule": ("PPO", env(), dict),
    "td3-after-log": ("TD3", env(actions=TORQUE), dict),
    "dqn-starting-log": ("DQN", env(actions=Discrete(2)), dict),
    "gail": ("GAIL", env(), lambda: {"discriminator_units": (4, 4), "intrinsic": rnd()}),
    "gail-from-log": ("GAIL", env(actions=TORQUE), lambda: {"discriminator_units": (4,), "horizon": 3}),
    "ppo-slate": (
        "PPO",
        lambda: Shelf(4, picks=2, form="rows", mask="observation"),
        lambda: {"candidates": "items", "action_mask": True, "item_units": (4, 4), "intrinsic": rnd()},
    ),
    "dqn-candidates": (
        "DQN",
        lambda: Shelf(4, mask="info"),
        lambda: {"candidates": "items", "action_mask": True, "item_units": (4, 4), "memory": "gru", "memory_units": 4},
    ),
    "dqn-graph": ("DQN", Neighbour, lambda: {"candidates": True, "item_units": (4, 4), "prioritized": True}),
    "bandit": ("Bandit", env(), lambda: {"hidden_units": (4,), "rollout_steps": 4}),
    "bandit-slate": (
        "Bandit",
        lambda: Shelf(4, picks=2, mask="info"),
        lambda: {"candidates": "items", "action_mask": True, "hidden_units": (4,), "rollout_steps": 4},
    ),
    "sac-history": ("SAC", lambda: History(box=True), lambda: {"item_units": (4, 4)}),
}


def train(agent, case, steps, start_from=None):
    make_env = None if case == "gail-from-log" else CASES[case][1]
    agent.fit(make_env, steps, num_envs=2, epochs=1, start_from=start_from, verbose=0)


def start(agent, case):
    """Its first training, which gives some cases a guide."""
    make_env = CASES[case][1]
    if case == "td3-after-log":
        agent.fit(rl.Log.record(lambda x: x[:2] - 3.5, make_env(), episodes=4, seed=0), 4, epochs=1, verbose=0)
    if case == "dqn-starting-log":
        return train(agent, case, 320, rl.Log.record(lambda x: int(x[0] > 3), make_env(), episodes=4, seed=0))
    rule = (lambda x: int(x.argmax())) if case == "ppo-rule" else None
    return train(agent, case, 320 if rule or case == "td3-after-log" else 64, rule)


def checksum(variable):
    array = np.asarray(variable)
    return f"{array.dtype}{list(array.shape)} {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"


def tensors_of(agent):
    """Each weight with its optimiser slots and its lagging copy, then the optimisers' own state.

    Nothing here depends on where a tensor is kept, or on its name in the file.
    """
    layers = agent._learner._flatten_layers()
    holders = [x for layer in layers for value in vars(layer).values() for x in tf.nest.flatten(value)]
    optimizers = list({id(x): x for x in holders if isinstance(x, keras.Optimizer)}.values())
    pairs = [pair for layer in layers if type(layer).__name__ == "TargetNetwork" for pair in layer.pairs()]
    copies = {id(copy) for _, copy in pairs}
    weights = {id(x): {"name": x.name, "value": checksum(x)} for x in agent._learner.weights if id(x) not in copies}
    for original, copy in pairs:
        weights[id(original)]["target"] = checksum(copy)
    for optimizer in optimizers:
        for kind, slots in vars(optimizer).items():
            if kind in ("_momentums", "_velocities", "_average_gradients", "_model_variables_moving_average"):
                for weight, slot in zip(optimizer._trainable_variables, slots, strict=True):
                    weights[id(weight)][kind] = checksum(slot)
    clocks = [
        {"name": "optimizer", "value": checksum(x.iterations), "rate": checksum(x.learning_rate)} for x in optimizers
    ]
    return [*weights.values(), *clocks]


def replay_in(path):
    with zipfile.ZipFile(path) as archive, h5py.File(archive.open("model.weights.h5")) as weights:
        stored = [(key, value) for key, value in weights["vars"].items() if key.startswith("replay.")]
        files = [name for name in archive.namelist() if name.startswith("assets/replay/")]
        stored += [(f"replay.{Path(name).stem}", np.load(archive.open(name))) for name in files]
        return {key.replace(".recent.", "."): checksum(value) for key, value in stored}


def outputs_of(agent, case):
    """What it does and estimates along one seeded episode."""
    game, actor, rows = CASES[case][1](), agent.actor(), []
    (observation, info), reward = game.reset(seed=5), 0.0
    for _ in range(3):
        action = actor(observation, reward, info.get("action_mask"))
        rows.append({"action": action, **agent.estimates(observation, action_mask=info.get("action_mask"))})
        observation, reward, _, _, info = game.step(action)
    return {name: np.array([row[name] for row in rows]).tolist() for name in rows[0]}


def write(folder, cases):
    if existing := [case for case in cases if (folder / f"{case}.keras").exists()]:
        raise FileExistsError(f"{folder} pins {existing} already.")
    folder.mkdir(parents=True, exist_ok=True)
    for case, (name, make_env, arguments) in cases.items():
        keras.utils.set_random_seed(0)
        lagging = {"target_update_every": 24, "target_update_rate": 0.5} if takes(name, "dueling") else {}
        agent = small(name, make_env, **lagging | arguments())
        start(agent, case)
        agent.save(folder / f"{case}.keras", replay=True)
        record = {
            "env_steps": agent.env_steps,
            "tensors": tensors_of(agent),
            "replay": replay_in(folder / f"{case}.keras"),
        }
        lines = json.dumps(record | {"outputs": outputs_of(agent, case)}).replace("}, ", "},\n")
        (folder / f"{case}.json").write_text(lines + "\n")
        if case == "sac":
            agent.save_weights(folder / "sac.weights.h5")


if __name__ == "__main__":
    write(Path(sys.argv[1]), {case: CASES[case] for case in sys.argv[2:] or CASES})
