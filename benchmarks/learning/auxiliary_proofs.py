"""The smallest task that shows each auxiliary task doing its job. All data here is generated."""

import keras
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, Discrete

import tfagents_lite as rl
from tfagents_lite.compiling import graph
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import PolicyInput, take
from tfagents_lite.learning.minimizer import Minimizer


def endless_episode(observations, actions, rewards):
    """One env's steps as a trajectory `[T, 1, ...]`. There is one more observation than there are steps."""
    steps, rewards = np.arange(len(actions), dtype=np.int32), np.float32(rewards)
    inputs = PolicyInput(observations[:-1], (), (), 0 * rewards, steps)
    successor = PolicyInput(observations[1:], (), (), rewards, steps + 1)
    trajectory = rl.Trajectory(inputs, np.int32(actions), rewards, steps < 0, steps < 0, successor)
    return tf.nest.map_structure(lambda x: tf.constant(x)[:, None], trajectory)


def train_alone(task, env_spaces, trajectory, updates, seed):
    """Trains a task and the encoder on a fixed buffer, with no other loss and an annealed rate. Returns the policy."""
    steps = len(trajectory.reward)
    encoder = keras.layers.Dense(64, "relu", kernel_initializer=keras.initializers.HeNormal(seed))
    agent = rl.A2C(
        seed=seed, auxiliary=[task], auxiliary_replay=steps, encoder=keras.Sequential([keras.layers.Flatten(), encoder])
    )
    agent.build_from_config(env_spaces.to_json())
    learner = agent.built_learner
    learner.tasks.start(1, steps)
    learner.tasks.observe(trajectory)
    optimizer = keras.optimizers.Adam()
    minimizer = Minimizer(optimizer, [encoder, task], learner.context, "alone")

    def update(index):
        optimizer.learning_rate.assign(2e-3 * (1 - tf.cast(index, tf.float32) / updates))
        minimizer.step(lambda: learner.tasks.loss(learner.policy), learner.settings.max_grad_norm)

    tf.function(lambda: graph.repeat(updates, update), jit_compile=True, autograph=False).get_concrete_function()()
    return learner.policy


def reward_recall(rewarded_share):
    """One step in 200 shows a cue among noise and pays. The score is the recall on steps that were not trained on."""

    def cued_steps(random, count=8000):
        cues = np.arange(count + 1) % 200 == 199
        observations = np.float32(np.column_stack([random.normal(size=(count + 1, 8)), 3 * cues]))
        return endless_episode(observations, random.integers(2, size=count), cues[:-1])

    def run(seed):
        random, task = np.random.default_rng(seed), rl.RewardPrediction(rewarded_share=rewarded_share)
        policy = train_alone(task, EnvSpaces(Box(-9, 9, (9,)), Discrete(2)), cued_steps(random), 200, seed)
        windows = take(rl.fold_batch(cued_steps(random)), np.arange(3)[:, None] + np.arange(7998))
        predicted, paid = np.argmax(task.logits(policy, windows), axis=1) == 2, windows.reward[-1].numpy() > 0
        return {"score": predicted[paid].mean(), "false_alarms": predicted[~paid].mean()}

    return run


class LatePixelControl(rl.PixelControl):
    """The classic mistake: an action is credited with the change that the action before it made."""

    def loss(self, policy, trajectory):
        self._earlier = trajectory.observation[0]
        return super().loss(policy, take(trajectory, [1]))

    def _changes(self, policy, before, after):
        return super()._changes(policy, self._earlier, before)


def cell_values(late):
    """A dot walks at random on a 5 x 5 grid drawn at 20 x 20. The score is the R^2 of the learnt Q-values
    against value iteration's, over all 25 states, 25 cells and 4 actions."""
    rows, columns = np.divmod(np.arange(25)[:, None], 5)
    moves = 5 * np.clip(rows + np.array([-1, 1, 0, 0]), 0, 4) + np.clip(columns + np.array([0, 0, -1, 1]), 0, 4)
    frames = np.uint8(255 * np.eye(25)).reshape(25, 5, 5, 1).repeat(4, 1).repeat(4, 2)
    changes, exact = np.abs(np.eye(25)[moves] - np.eye(25)[:, None]), np.zeros((25, 4, 25))
    for _ in range(200):
        exact = changes + 0.9 * exact.max(1)[moves]

    def run(seed):
        actions, states = np.random.default_rng(seed).integers(4, size=2000), [0]
        for action in actions:
            states.append(moves[states[-1], action])
        # One-step returns: longer ones would mix in the values of the random walk.
        task = LatePixelControl(sequence_steps=2, batch_size=128) if late else rl.PixelControl(sequence_steps=1)
        env_spaces = EnvSpaces(Box(0, 255, (20, 20, 1), np.uint8), Discrete(4))
        policy = train_alone(task, env_spaces, endless_episode(frames[states], actions, 0 * actions), 10_000, seed)
        learnt = task.q_values(policy.trunk.encode(frames)).numpy().transpose(0, 2, 1)
        return {"score": 1 - np.mean((learnt - exact) ** 2) / exact.var()}

    return run


class Corridor(rl.envs.GraphEnv):
    """Whatever the action, the agent moves one of 50 places on. The last step pays 1."""

    observation_space, action_space = Box(0, 1, (50,)), Discrete(2)

    def reset(self, count, seed):
        return tf.zeros([count], tf.int32)

    def step(self, state, action, seed):
        return state + 1, tf.cast(state == 49, tf.float32), state == 49

    def observe(self, state):
        return tf.one_hot(state, 50)


def corridor_error(make_agent):
    """The score is the root mean squared error of the critic after 8,000 steps."""
    env = Corridor()

    def run(seed):
        agent = make_agent(seed=seed)
        agent.fit(env, 8000, epochs=1, verbose=0)
        values = agent.estimates(np.eye(50, dtype=np.float32))["value"]
        return {"score": np.sqrt(np.mean((values - 0.99 ** np.arange(50)[::-1]) ** 2))}

    return run
