"""What a log says of its system: the rewards, the next states, the endings, and how its actions were chosen."""

import functools
import itertools
import weakref
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import keras
import numpy as np
import tensorflow as tf
from scipy import special

from tfagents_lite.compiling import graph
from tfagents_lite.core import spaces
from tfagents_lite.core.distributions import ActionCodec, ActionDistribution, join
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Nest, fold_batch, unfold_batch
from tfagents_lite.learning.minimizer import Adam
from tfagents_lite.log_models.early_stopping import EarlyStopping
from tfagents_lite.log_models.transition import Outcomes
from tfagents_lite.logs.arrays import Rows, pick_rows
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.transitions import Transitions
from tfagents_lite.models.layers import flatten
from tfagents_lite.models.mixture import LEAST_STD, Mixture
from tfagents_lite.models.preprocessing import Preprocessor
from tfagents_lite.system.startup import garbage_collection_paused

MEMBERS, _UNITS = 5, 64
ROUNDS, UPDATES_PER_ROUND = 40, 50
_BATCH_SIZE, _MOST_HELD_OUT, _MOST_FOR_SCALING, _FIRST_RATE = 128, 2048, 200_000, 5e-3
_MODES, _MOST_MASKS, _CHUNK, _ROWS_FOR_STATE_ERRORS = 4, 512, 16_384, 50_000

_Derived = TypeVar("_Derived")
_fitted: weakref.WeakKeyDictionary[Log, tuple[int, "LogModel"]] = weakref.WeakKeyDictionary()


class Situation(NamedTuple):
    """What the model is told before an action, for a batch of steps."""

    observation: Nest
    mask: Nest
    """The legal actions, or `()` for a log that has no masks."""
    elapsed: Nest
    """The steps since the episode began. An episode can end on time though its observations show no clock."""


class Ensemble:
    """Small networks in one batched product. Each has two hidden layers and a skip connection, and starts at 0."""

    def __init__(self, inputs: int, outputs: int, generator: np.random.Generator) -> None:
        def variable(rows: int, columns: int, size: float = 0.0) -> keras.Variable:
            return keras.Variable(np.float32(generator.normal(0, size, (MEMBERS, rows, columns))), dtype="float32")

        self._hidden = [
            (variable(rows, columns, (2 / rows) ** 0.5), variable(1, columns))
            for rows, columns in itertools.pairwise([inputs, _UNITS, _UNITS])
        ]
        self._last = variable(inputs + _UNITS, outputs), variable(1, outputs)
        self.weights = [*itertools.chain(*self._hidden, self._last)]

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        """`[MEMBERS, N, outputs]`, from each member's own `[MEMBERS, N, inputs]`."""
        features = inputs
        for kernel, bias in self._hidden:
            features = tf.nn.relu(features @ kernel.value + bias.value)
        return tf.concat([features, inputs], axis=2) @ self._last[0].value + self._last[1].value


class LogModel:
    """An ensemble for each thing that it predicts. Each member has its own initial weights, and holds out its own fifth
    of the episodes for early stopping. So the members' spread shows how much the log leaves uncertain.

    Methods take folded batches, `[MEMBERS * N]`, in which each member has its own N rows.

    Attributes:
        situations: of the log's rows.
        sample: some rows, in a random order.
        folds: for each row, the member that never learnt from it.
    """

    def __init__(self, log: Log, seed: int) -> None:
        env_spaces = EnvSpaces(log.observation_space, log.action_space)
        steps, self.times = Transitions.of(log, env_spaces), log.times
        if env_spaces.has_screen:
            raise ValueError("A model of a log cannot predict screens: this needs observations that are numbers.")
        self.steps, self.env_spaces, self.codec = steps, env_spaces, ActionCodec(env_spaces.action)
        self.situations = Situation(steps.observations, steps.masks, np.int32(steps.elapsed))
        self.has_masks = isinstance(steps.masks, np.ndarray)
        self._seed = seed
        self._derived: dict[Any, Any] = {}
        generator, count = self.generator("fitting"), len(steps.rewards)
        self.sample = generator.permutation(count)[:_MOST_FOR_SCALING]
        self._scalers = [Preprocessor(space, normalize=True) for space in (env_spaces.observation, env_spaces.action)]
        for scaler, batch in zip(self._scalers, (steps.observations, steps.actions), strict=True):
            scaler.adapt(pick_rows(batch, self.sample))
        self.outcomes, self._moves = Outcomes(env_spaces), steps.has_successor & ~steps.terminated
        if len(rows := self.sample[self._moves[self.sample]]):
            self.outcomes.adapt_scaling(*pick_rows((steps.observations, steps.next_observations), rows))
        self._reward_mean, self._reward_std = float(steps.rewards.mean()), float(steps.rewards.std())
        self._ending_logits, self._clock = _by_step(steps, self.times)
        self._mode_offsets = self._spread_modes()
        self.noise_size = self.codec.width + len(self._mode_offsets)
        """The uniform numbers that one draw from `behaviour` needs."""

        situation, action = pick_rows((self.situations, steps.actions), slice(1))
        state_size, pair_size = self._state(situation).shape[1], self._pair(situation, action).shape[1]
        self._ensembles = {
            "reward": Ensemble(pair_size, 1, generator),
            "behaviour": Ensemble(state_size, self._mode_offsets.size, generator),
        }
        if not steps.is_one_step:
            outputs = self.outcomes.codec.width + self.outcomes.codec.continuous_size + 1
            self._ensembles["dynamics"] = Ensemble(pair_size, outputs, generator)
        if self.has_masks and not steps.is_one_step:
            masks, counts = np.unique(steps.next_masks[self.sample], axis=0, return_counts=True)
            commonest = np.argsort(-counts)[:_MOST_MASKS]
            self._masks, self._mask_log_counts = np.float32(masks[commonest]), np.float32(np.log(counts[commonest]))
            observation_size = self.observation_features(situation.observation).shape[1]
            self._ensembles["masks"] = Ensemble(pair_size + observation_size, masks.shape[1], generator)
        # Folds hold whole episodes, or runs of rows if the episodes are too few.
        groups = steps.episodes if steps.episodes[-1] >= 2 * MEMBERS else np.arange(count) * 20 * MEMBERS // count
        self.folds = (generator.permutation(groups[-1] + 1) % MEMBERS)[groups]
        self._fit(generator)

    @classmethod
    def of(cls, log: Log, seed: int) -> "LogModel":
        """The latest is kept for as long as the log, so that further policies are judged at little cost."""
        if _fitted.get(log, (None,))[0] != seed:
            _fitted[log] = seed, cls(log, seed)
        return _fitted[log][1]

    def derived(self, make: Callable[["LogModel"], _Derived]) -> _Derived:
        """`make(self)`, made once for all the policies that are judged."""
        if make not in self._derived:
            self._derived[make] = make(self)
        return self._derived[make]

    def generator(self, purpose: str) -> np.random.Generator:
        """A stream for each purpose. `default_rng(seed)` could repeat the very draws that made the log."""
        return np.random.default_rng([self._seed, zlib.crc32(purpose.encode())])

    def held_out(self, function: Callable[..., tf.Tensor], *batches: Nest, rows: Any = None) -> np.ndarray:
        """`function` of batches as long as the log, for all its rows or some: each by the member that never saw it."""
        rows = np.arange(len(self.folds)) if rows is None else rows
        results = []
        for chunk in np.split(rows, range(_CHUNK, len(rows), _CHUNK)):
            folds = self.folds[chunk]
            is_held_out = folds[:, None] == np.arange(MEMBERS)
            places = (np.cumsum(is_held_out, axis=0) - 1)[is_held_out]
            table = np.full((MEMBERS, places.max() + 1), chunk[0])
            table[folds, places] = chunk
            results.append(unfold_batch(function(*pick_rows(batches, table.ravel())), MEMBERS).numpy()[folds, places])
        return np.concatenate(results).astype(np.float64)

    @functools.cached_property
    def reward_errors(self) -> np.ndarray:
        """Each logged reward, less its held-out prediction."""
        return self.steps.rewards - self.held_out(self.rewards, self.situations, self.steps.actions)

    @functools.cached_property
    def state_errors(self) -> tuple[np.ndarray, np.ndarray]:
        """Some rows, and `[rows, size]`: their next states and endings, less the held-out predictions."""
        rows = self.sample[:_ROWS_FOR_STATE_ERRORS]
        return rows, self.held_out(self._state_errors, self._targets(), rows=rows)

    def observation_features(self, observation: Nest) -> tf.Tensor:
        return join([flatten(leaf) for leaf in tf.nest.flatten(self._scalers[0].convert(observation))])

    def action_features(self, action: Nest) -> tf.Tensor:
        return join([flatten(leaf) for leaf in tf.nest.flatten(self._scalers[1].convert(action))])

    def rewards(self, situation: Situation, action: Nest) -> tf.Tensor:
        return self._reward_mean + self._reward_std * self._run("reward", self._pair(situation, action))[:, 0]

    def behaviour(self, situation: Situation) -> Mixture:
        """The logging policy."""
        outputs = tf.reshape(self._run("behaviour", self._state(situation)), [-1, *self._mode_offsets.shape])
        outputs += self._mode_offsets
        return Mixture(self.codec, outputs[..., -1], *_parameters(self.codec, outputs), situation.mask)

    def dynamics(self, situation: Situation, action: Nest) -> tuple[ActionDistribution, tf.Tensor]:
        """The distribution of the outcome, and the logit of an ending."""
        outputs = self._run("dynamics", self._pair(situation, action))
        ending = outputs[:, -1] + _at_step(self._ending_logits, situation.elapsed)
        return ActionDistribution(self.outcomes.codec, *_parameters(self.outcomes.codec, outputs)), ending

    def following(self, situation: Situation, action: Nest, observation: Nest, noise: tf.Tensor) -> Situation:
        """The situation in which the next `observation` is seen. Its mask is drawn with uniform noise `[N, 1]`."""
        if not self.has_masks:
            return Situation(observation, (), situation.elapsed + 1)
        logits = self._mask_logits(self._mask_scores(situation, action, observation))
        places = tf.reduce_sum(tf.cast(tf.cumsum(tf.nn.softmax(logits), axis=1)[:, :-1] < noise, tf.int32), axis=1)
        mask = tf.gather(self._masks, places)
        return Situation(self._showing(observation, mask), mask > 0, situation.elapsed + 1)

    def _state_errors(self, targets: Nest) -> tf.Tensor:
        situation, action, _, successor, _, moves, terminated = targets
        outcomes, ending = self.dynamics(situation, action)
        expected = join([x if part.continuous else part.probabilities(x) for part, x, _ in outcomes.parts])
        found = self.outcomes.codec.features(self._outcome(situation, successor))
        of_states = (found - expected) * moves[:, None].astype(np.float32)
        return join([of_states, (terminated - tf.sigmoid(ending))[:, None]])

    def _run(self, name: str, features: tf.Tensor) -> tf.Tensor:
        return fold_batch(self._ensembles[name](unfold_batch(features, MEMBERS)))

    def _state(self, situation: Situation) -> tf.Tensor:
        features = [self.observation_features(situation.observation)]
        if self.has_masks:
            features.append(tf.cast(situation.mask, tf.float32))
        if not self.steps.is_one_step:
            features.append(_at_step(self._clock, situation.elapsed))
        return join(features)

    def _pair(self, situation: Situation, action: Nest) -> tf.Tensor:
        return join([self._state(situation), self.action_features(action)])

    def _outcome(self, situation: Situation, successor: Nest) -> Nest:
        return self.outcomes.codec.from_env(self.outcomes.outcome(situation.observation, successor))

    def _spread_modes(self) -> np.ndarray:
        """Offsets `[modes, size]` that start each mode of the logging policy near another logged action."""
        codec = self.codec
        is_one_choice = len(codec.parts) == 1 and codec.parts[0].size == 1 and not codec.continuous_size
        modes = 1 if is_one_choice else _MODES
        actions = codec.features(codec.from_env(pick_rows(self.steps.actions, self.sample[:1000]))).numpy()
        offsets = np.zeros((modes, codec.width + codec.continuous_size + 1), np.float32)
        if modes > 1:
            ranks = (np.arange(modes) * 2 + 1) * len(actions) // (2 * modes)
            offsets[:, : codec.width] = actions[np.lexsort(actions.T)[ranks]]
        return offsets

    # The next mask is one of the logged masks, so it always leaves a choice, and actions that go together stay so.

    def _mask_scores(self, situation: Situation, action: Nest, successor: Nest) -> tf.Tensor:
        """For each action, how much its being legal adds to the logit of a mask."""
        unmasked = self._showing(successor, tf.zeros_like(situation.mask))
        return self._run("masks", join([self._pair(situation, action), self.observation_features(unmasked)]))

    def _mask_logits(self, scores: tf.Tensor) -> tf.Tensor:
        return tf.matmul(scores, self._masks, transpose_b=True) + self._mask_log_counts

    def _showing(self, observation: Nest, mask: tf.Tensor) -> Nest:
        """The observation with this mask, if it holds one."""
        if not self.env_spaces.mask_in_observation:
            return observation
        leaves = tf.nest.flatten(observation[spaces.MASK_KEY])
        pieces = tf.split(mask, [int(np.prod(leaf.shape[1:])) for leaf in leaves], axis=1)
        shown = [tf.cast(tf.reshape(x, tf.shape(leaf)), leaf.dtype) for x, leaf in zip(pieces, leaves, strict=True)]
        return observation | {spaces.MASK_KEY: tf.nest.pack_sequence_as(observation[spaces.MASK_KEY], shown)}

    def _targets(self) -> Nest:
        steps, moves = self.steps, self._moves
        successors = tf.nest.map_structure(  # The observation after an ending may be anything, so it is left out.
            lambda now, then: np.where(moves.reshape(-1, *[1] * (now.ndim - 1)), then, now),
            steps.observations,
            steps.next_observations,
        )
        rewards, ends = (steps.rewards - self._reward_mean) / (self._reward_std or 1), np.float32(steps.terminated)
        return self.situations, steps.actions, np.float32(rewards), successors, steps.next_masks, moves, ends

    def _losses(self, targets: Nest) -> tf.Tensor:
        """`[ensembles, MEMBERS]`."""
        situation, action, reward, successor, next_mask, moves, terminated = targets
        losses = [
            tf.square(self._run("reward", self._pair(situation, action))[:, 0] - reward),
            -self.behaviour(situation).log_prob(self.codec.from_env(action)),
        ]
        if "dynamics" in self._ensembles:
            outcomes, ending = self.dynamics(situation, action)
            of_outcome = tf.where(moves, -outcomes.log_prob(self._outcome(situation, successor)), 0.0)
            losses.append(of_outcome + tf.nn.sigmoid_cross_entropy_with_logits(terminated, ending))
        if "masks" in self._ensembles:
            scores = self._mask_scores(situation, action, successor)
            # The row's own mask competes too, since it may be too rare to be among the others.
            own = tf.reduce_sum(scores * tf.cast(next_mask, tf.float32), axis=1, keepdims=True)
            losses.append(tf.where(moves, tf.reduce_logsumexp(join([self._mask_logits(scores), own]) - own, 1), 0.0))
        return tf.reduce_mean(tf.reshape(losses, [len(losses), MEMBERS, -1]), axis=2)

    def _fit(self, generator: np.random.Generator) -> None:
        # `order` lists the rows fold after fold. A member trains on those from its own fold's end round to its start.
        rows, order = Rows(self._targets()), np.argsort(self.folds + generator.random(len(self.folds)))
        sizes = np.bincount(self.folds, minlength=MEMBERS)[:, None]
        ends, kept = np.cumsum(sizes)[:, None], min(sizes.max(), _MOST_HELD_OUT)
        held_out = order[(ends - sizes + np.arange(kept) % np.maximum(sizes, 1)) % len(order)].ravel()
        models = [ensemble.weights for ensemble in self._ensembles.values()]
        optimizer, weights = Adam(), list(itertools.chain(*models))
        optimizer.build(weights)

        def update(drawn: tf.Tensor) -> None:
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(self._losses(rows.take(drawn)))
            gradients = tape.gradient(loss, [weight.value for weight in weights])
            optimizer.apply([tf.clip_by_norm(gradient, 10.0) for gradient in gradients], weights)

        def one_round(drawn: tf.Tensor, held_out: tf.Tensor) -> tf.Tensor:
            graph.repeat(UPDATES_PER_ROUND, lambda index: update(drawn[index]))
            return self._losses(rows.take(held_out))

        run = garbage_collection_paused()(tf.function(graph.fuse(one_round), autograph=False))
        rounds = max(1, ROUNDS // 2) if self.steps.is_one_step else ROUNDS
        stopping, shape = EarlyStopping(models), (UPDATES_PER_ROUND, MEMBERS, _BATCH_SIZE)
        for rate in _FIRST_RATE * np.cos(np.arange(rounds) / rounds * np.pi / 2) ** 2:
            optimizer.learning_rate = float(rate)
            drawn = order[(ends + generator.integers(np.maximum(len(order) - sizes, 1), size=shape)) % len(order)]
            stopping.record(run(drawn.reshape(UPDATES_PER_ROUND, -1), held_out).numpy())
        stopping.restore()


def for_each_member(batch: Nest) -> Nest:
    """`[N, ...]` as `[MEMBERS * N, ...]`, so that all members see the same rows."""
    return tf.nest.map_structure(lambda x: tf.concat([x] * MEMBERS, axis=0), batch)


def _parameters(codec: ActionCodec, outputs: tf.Tensor) -> tuple[tf.Tensor, Nest]:
    """A distribution's logits and means, and its `log_std`, from all of a network's outputs but the last."""
    centres, spreads = outputs[..., : codec.width], outputs[..., codec.width : -1]
    return centres, tf.math.log(0.5 * tf.nn.softplus(spreads) + LEAST_STD) if codec.continuous_size else ()


def _by_step(steps: Transitions, times: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """For each step of an episode: the logit of the share of episodes that ended there, and its two features."""
    reached, rate = np.bincount(steps.elapsed), steps.terminated.mean()
    logits = np.full(len(reached), -50.0)
    if 0 < rate < 1:  # A step that few episodes reached is drawn towards the overall rate.
        logits = special.logit((np.bincount(steps.elapsed, steps.terminated) + 5 * rate) / (reached + 5))
    age = np.linspace(-1, 1, len(reached))
    if times is not None and np.ptp(times[steps.firsts]) < len(reached) / 2:
        age[:] = 0  # The episodes ran side by side, so their age is also the date, and would explain away a drift.
    return logits.astype(np.float32), np.stack([age, (logits - np.median(logits)) / 4], axis=1, dtype=np.float32)


def _at_step(table: np.ndarray, elapsed: tf.Tensor) -> tf.Tensor:
    return tf.gather(table, tf.minimum(elapsed, len(table) - 1))
