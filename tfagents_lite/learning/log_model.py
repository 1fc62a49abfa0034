"""What a log says of its system: the rewards, the next states, the endings, and how its actions were chosen."""

import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite import spaces
from tfagents_lite.compiling import graph
from tfagents_lite.distributions import ActionCodec, ActionDistribution, join
from tfagents_lite.learning.adam import Adam
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.logged_arrays import Rows, pick_rows
from tfagents_lite.logs.transitions import Transitions
from tfagents_lite.models.ensemble import MEMBERS, Ensemble
from tfagents_lite.models.layers import flatten
from tfagents_lite.models.preprocessing import Preprocessor
from tfagents_lite.models.transition import LEAST_STD, Outcomes
from tfagents_lite.startup import garbage_collection_paused
from tfagents_lite.trajectory import Nest, fold_batch, unfold_batch

ROUNDS, UPDATES_PER_ROUND = 40, 50
_BATCH_SIZE, _MOST_HELD_OUT, _MOST_FOR_SCALING, _FIRST_RATE = 128, 2048, 200_000, 5e-3

_fitted: weakref.WeakKeyDictionary[Log, tuple[int, "LogModel"]] = weakref.WeakKeyDictionary()


class LogModel:
    """Three ensembles. Each member has its own start and leaves out its own fifth of the episodes, which tells it
    when to stop. So the members differ by about as much as the log leaves open.

    Attributes:
        folds: for each row, the member that never learnt from it.
    """

    def __init__(self, steps: Transitions, env_spaces: spaces.EnvSpaces, seed: int) -> None:
        if env_spaces.has_screen:
            raise ValueError("A model of a log cannot predict screens: this needs observations that are numbers.")
        self.steps, self.env_spaces, self.codec = steps, env_spaces, ActionCodec(env_spaces.action)
        generator, count = np.random.default_rng(seed), len(steps.rewards)
        self.sample = generator.permutation(count)[:_MOST_FOR_SCALING]
        """Some rows, in a random order."""
        self._scalers = [Preprocessor(space, normalize=True) for space in (env_spaces.observation, env_spaces.action)]
        for scaler, batch in zip(self._scalers, (steps.observations, steps.actions), strict=True):
            scaler.update(pick_rows(batch, self.sample))
        self.outcomes, moves = Outcomes(env_spaces), steps.has_successor & ~steps.terminated
        if len(rows := self.sample[moves[self.sample]]):
            self.outcomes.adapt(*pick_rows((steps.observations, steps.actions, steps.next_observations), rows))
        self._reward_mean, self._reward_std = float(steps.rewards.mean()), float(steps.rewards.std())
        self._ending_rate = float(steps.terminated.mean())

        state_size, action_size = (x.shape[1] for x in self.features(*pick_rows(steps[:2], slice(1))))
        self._reward = Ensemble(state_size + action_size, 1, generator)
        self._behaviour = Ensemble(state_size, self.codec.width + self.codec.continuous_size, generator)
        self._ensembles = [self._reward, self._behaviour]
        if not steps.is_one_step:
            outputs = self.outcomes.codec.width + self.outcomes.codec.continuous_size + 1
            self._ensembles.append(dynamics := Ensemble(state_size + action_size, outputs, generator))
            self._dynamics = dynamics
        groups = steps.episodes if steps.episodes[-1] >= 2 * MEMBERS else np.arange(count) * 20 * MEMBERS // count
        self.folds = (generator.permutation(groups[-1] + 1) % MEMBERS)[groups]
        self._fit(moves, generator)

    @classmethod
    def of(cls, log: Log, seed: int) -> "LogModel":
        """The latest is kept for as long as the log, so that further policies are judged at little cost."""
        if _fitted.get(log, (None,))[0] != seed:
            env_spaces = spaces.EnvSpaces(log.observation_space, log.action_space)
            _fitted[log] = seed, cls(Transitions.of(log, env_spaces), env_spaces, seed)
        return _fitted[log][1]

    def features(self, observation: Nest, action: Nest = None) -> list[tf.Tensor]:
        """`[N, size]` for the observations, and for the env actions if they are given."""
        pairs = zip(self._scalers, [observation] if action is None else [observation, action], strict=False)
        return [join([flatten(leaf) for leaf in tf.nest.flatten(scaler.convert(x))]) for scaler, x in pairs]

    # These take features as an `Ensemble` does, and give an axis for the members.

    def rewards(self, pairs: tf.Tensor) -> tf.Tensor:
        return self._reward_mean + self._reward_std * self._reward(pairs)[..., 0]

    def behaviour_outputs(self, states: tf.Tensor) -> tf.Tensor:
        return self._behaviour(states)

    def dynamics(self, pairs: tf.Tensor) -> tuple[ActionDistribution, tf.Tensor]:
        """The distribution of the outcome, and the logit of an ending. Both are folded to `[MEMBERS * N]`."""
        outputs, rate = fold_batch(self._dynamics(pairs)), self._ending_rate
        ending = outputs[:, -1] + np.log(rate / (1 - rate)) if rate else tf.fill(tf.shape(outputs)[:1], -50.0)
        return _distribution(self.outcomes.codec, outputs[:, :-1]), ending

    def behaviour(self, outputs: tf.Tensor, mask: Nest = ()) -> ActionDistribution:
        """From `behaviour_outputs`, with any leading axes."""
        return _distribution(self.codec, outputs, mask)

    def _losses(self, rows: Nest) -> tf.Tensor:
        """`[ensembles, MEMBERS]`, from folded rows `[MEMBERS * N]`."""
        observation, action, reward, successor, moves, terminated, mask = rows
        states, actions = unfold_batch(self.features(observation, action), MEMBERS, reward.shape[0] // MEMBERS)
        pairs = join([states, actions])
        choices = self.behaviour(fold_batch(self._behaviour(states)), mask)
        losses = [
            tf.square(fold_batch(self._reward(pairs))[:, 0] - reward),
            -choices.log_prob(self.codec.from_env(action)),
        ]
        if not self.steps.is_one_step:
            outcomes, ending = self.dynamics(pairs)
            outcome = self.outcomes.codec.from_env(self.outcomes.outcome(observation, successor))
            of_ending = tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(terminated, tf.float32), ending)
            losses.append(
                tf.where(moves, -outcomes.log_prob(outcome), 0.0) + tf.where(moves | terminated, of_ending, 0.0)
            )
        return tf.reduce_mean(tf.reshape(losses, [len(losses), MEMBERS, -1]), axis=2)

    def _fit(self, moves: np.ndarray, generator: np.random.Generator) -> None:
        steps, order = self.steps, np.argsort(self.folds + generator.random(len(self.folds)))
        rewards = np.float32((steps.rewards - self._reward_mean) / (self._reward_std or 1))
        successors = tf.nest.map_structure(  # What an ending shows may be anything.
            lambda now, then: np.where(moves.reshape(-1, *[1] * (now.ndim - 1)), then, now),
            steps.observations,
            steps.next_observations,
        )
        rows = Rows((steps.observations, steps.actions, rewards, successors, moves, steps.terminated, steps.masks))
        sizes = np.bincount(self.folds, minlength=MEMBERS)[:, None]
        ends, kept = np.cumsum(sizes)[:, None], min(sizes.max(), _MOST_HELD_OUT)
        held_out = order[(ends - sizes + np.arange(kept) % np.maximum(sizes, 1)) % len(order)].ravel()
        optimizer, weights = Adam(), [x for ensemble in self._ensembles for x in ensemble.weights]
        optimizer.build(weights)

        def update(drawn: tf.Tensor) -> None:
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(self._losses(rows.take(drawn)))
            optimizer.apply(
                [tf.clip_by_norm(x, 10.0) for x in tape.gradient(loss, [x.value for x in weights])], weights
            )

        def one_round(drawn: tf.Tensor, held_out: tf.Tensor) -> tf.Tensor:
            graph.repeat(UPDATES_PER_ROUND, lambda index: update(drawn[index]))
            return self._losses(rows.take(held_out))

        run = garbage_collection_paused()(tf.function(graph.fuse(one_round), autograph=False))
        least, best = np.full((len(self._ensembles), MEMBERS), np.inf), {id(x): x.numpy() for x in weights}
        rounds = max(1, ROUNDS // 2) if steps.is_one_step else ROUNDS
        for rate in _FIRST_RATE * np.cos(np.arange(rounds) / rounds * np.pi / 2) ** 2:
            optimizer.learning_rate = float(rate)
            places = generator.integers(
                np.maximum(len(order) - sizes, 1), size=(UPDATES_PER_ROUND, MEMBERS, _BATCH_SIZE)
            )
            losses = run(order[(ends + places) % len(order)].reshape(UPDATES_PER_ROUND, -1), held_out).numpy()
            for ensemble, better in zip(self._ensembles, losses < least, strict=True):
                for weight in ensemble.weights:
                    best[id(weight)][better] = weight.numpy()[better]
            least = np.fmin(least, losses)
        for weight in weights:
            weight.assign(best[id(weight)])


def _distribution(codec: ActionCodec, outputs: tf.Tensor, mask: Any = ()) -> ActionDistribution:
    log_std = (
        tf.math.log(0.5 * tf.nn.softplus(outputs[..., codec.width :]) + LEAST_STD) if codec.continuous_size else ()
    )
    return ActionDistribution(codec, outputs[..., : codec.width], log_std, mask)
