"""A live system as a source: its answered steps come in as rollouts, and it acts on a copy of the weights."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.acting.inference import Inference
from tfagents_lite.core import spaces
from tfagents_lite.core.trajectory import Nest, PolicyInput
from tfagents_lite.learning.exploration import PinkNoise, drift, expected_drift
from tfagents_lite.learning.guidance.teacher import Teacher
from tfagents_lite.learning.trainer import Trainer
from tfagents_lite.models.guided import Guided
from tfagents_lite.models.layers import full_precision
from tfagents_lite.models.policy import Policy
from tfagents_lite.models.sampling import for_sampling
from tfagents_lite.replay.experience import WarmUp
from tfagents_lite.runners.episodes import EpisodeWindow
from tfagents_lite.schedules import next_budget
from tfagents_lite.sources.live.records import Layout, by_episode
from tfagents_lite.sources.live.returns import Returns
from tfagents_lite.sources.source import Arrival, Source, Spec


class LiveSource(Source):
    def __init__(self, spec: Spec, min_probability: float | None = None) -> None:
        self.spec, self._min_probability = spec, min_probability

    def connect(self, trainer: Trainer, episodes: EpisodeWindow) -> None:
        learner, context = trainer.learner, trainer.context
        if not learner.tolerates_lag():
            raise ValueError(
                "This agent learns only from its very latest policy, so it cannot learn online: use rl.PPO."
            )
        for option, reason in learner.online_refusals().items():
            if reason:
                raise ValueError(f"online cannot take {option}, since {reason}.")
        trainer.experience.go_live()
        steps, self._columns = trainer.experience.live_shape(self.spec.num_envs)
        self.trainer, self.rollout_size = trainer, steps * self._columns
        self.is_prompt = trainer.experience.is_prompt
        self.layout = Layout(learner.policy, bool(self.spec.columns and self.spec.columns.catalogue))
        self.collector = _with_propensities(trainer.start(self._columns, steps), self._min_probability)
        self._episodes, self._returns = episodes, Returns()
        self._stretch_budget(self.spec.steps)
        context.rate_is_scheduled.assign(True)
        self._rate_share = tf.Variable(1.0, trainable=False)
        self._recent, self._last_ticket = self.layout.blank(0), 0
        self._arrival = self._as_arrival(self.layout.blank(self.rollout_size), 0)

    def start(self, last_step: int) -> None:
        super().start(last_step)
        self._planned_end = int(self.trainer.context.env_steps) + self.spec.steps
        self.trainer.context.rate_share = self._rate_share
        # Waiting for a second warm-up, loops that are short and saved without their replay would never learn.
        self.trainer.experience.skip_warm_up(True)

    def feed(self, records: np.ndarray) -> None:
        """Fewer steps than a rollout are filled up with those before them, and learnt at their share of the rate."""
        size = len(records) if self.is_prompt else self.rollout_size
        self._recent = records if self.is_prompt else np.concatenate([self._recent, records])[-size:]
        self._arrival = self._as_arrival(_repeated(self._recent, size), len(records))
        self._stretch_budget(len(records))
        if self.trainer.learner.guide:
            self._episodes.extend(self._returns.add(records))
        # A loop that has gone past its plan, or has none, may fill any replay.
        is_planned = self.trainer.context.env_steps.numpy() < self._planned_end
        self.trainer.last_step = self._planned_end if is_planned else 2**62
        self._rate_share.assign(len(records) / size * self.trainer.experience.rate_share(size))

    def wait(self) -> Arrival:
        return self._arrival

    def specs_of(self, arrival: Nest) -> Nest:
        specs = super().specs_of(arrival)
        if not self.is_prompt:
            return specs
        steps = tf.nest.map_structure(lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), specs.rollout.trajectory)
        return specs._replace(rollout=specs.rollout._replace(trajectory=steps))

    def finish(self) -> None:
        self.trainer.context.rate_share = None
        self.trainer.experience.skip_warm_up(False)
        self.trainer.finish()

    def _as_arrival(self, records: np.ndarray, new_steps: int) -> Arrival:
        rollout = self.layout.rollout(records, self._columns, self.trainer.learner.on_policy)
        if self.is_prompt:  # It gets steps in any order, so it is told how many decisions each is from the one before.
            tickets = by_episode(records)["ticket"]
            gaps = np.diff(tickets, prepend=self._last_ticket or tickets[0] - 1).astype(np.float32)[:, None]
            rollout = rollout._replace(trajectory=rollout.trajectory._replace(extras={"gap": gaps}))
            self._last_ticket = int(tickets[-1])
        return Arrival(rollout, np.int64(new_steps))

    def _stretch_budget(self, steps: int) -> None:
        context = self.trainer.context
        budget, now = int(context.budget.numpy()), int(context.env_steps.numpy())
        if (stretched := next_budget(budget, now, now + steps)) != budget:
            context.budget.assign(stretched)


def _repeated(records: np.ndarray, size: int) -> np.ndarray:
    """`size` rows. Each copy of an episode counts as another one, so that its steps still follow each other."""
    if len(records) == size:
        return records
    copies, rows = np.divmod(np.arange(size), len(records))
    repeated = records[rows]
    repeated["episode"] += copies * (records["episode"].max() + 1)
    return repeated


def _with_propensities(collector: Policy, min_probability: float | None) -> Policy:
    """The collector, changed where it must be for exact propensities, and for a floor."""
    if isinstance(collector, PinkNoise):
        tosses_a_coin = isinstance(collector.policy, Guided) and not collector.policy.blends
        if collector.codec.continuous_size == collector.codec.width and not tosses_a_coin:
            return collector
        collector = collector.policy  # No formula gives a choice's probability under noise that drifts.
    if isinstance(collector, Guided):
        collector = collector.around(_with_propensities(collector.policy, None))
    if isinstance(collector, WarmUp):  # Its uniform actions are above any floor.
        return collector.around(for_sampling(collector.policy, min_probability))
    return for_sampling(collector, min_probability)


class Explorer:
    """One exploring step on a copy of the weights. An update locks the variables themselves for as long as it runs.

    An episode's `carry` is its policy's state and its pink noise, each with one row, or `()`.
    """

    def __init__(self, collector: Policy, generator: np.random.Generator, teacher: Teacher | None) -> None:
        self._is_pink, self._generator, self._noise_size = (
            isinstance(collector, PinkNoise),
            generator,
            collector.noise_size,
        )
        self._inference = Inference(collector.policy if self._is_pink else collector)
        policy, elapsed, drifts = self._inference.policy, (), ()
        inputs, noise = policy.input_specs(1), tf.TensorSpec([1, self._noise_size])
        if self._is_pink:
            elapsed, drifts = (
                inputs.elapsed,
                tf.TensorSpec([1, policy.noise_size, self._noise_size // policy.noise_size]),
            )
        advice = spaces.tensor_specs(policy.env_spaces.action, 1) if teacher else ()
        specs = inputs.observation, inputs.action_mask, elapsed, noise, (inputs.state, drifts), advice
        self._function = self._inference.trace(self._step, specs, on_copies=True)
        self.refresh()
        observation, mask, *_, self.first_carry, advice = tf.nest.map_structure(_zeros, specs)
        # The first call optimises the graph. The rule is not asked about a state that never came.
        self._advice = lambda observation, mask: advice
        self.knows_propensities = isinstance(self.act(observation, mask, 0, self.first_carry)[2], np.ndarray)
        if teacher:
            self._advice = teacher.answer

    def refresh(self) -> None:
        self._weights = self._inference.copy_weights()

    def act(self, observation: Nest, mask: Nest, elapsed: int, carry: Nest) -> tuple[Nest, Nest, Any, Any, Nest]:
        """The action; its sample; `log_propensity` and `log_sample_prob`, or `()` if unknown; and the next carry."""
        noise = self._generator.random((1, self._noise_size), np.float32)
        steps = np.array([elapsed], np.int32) if self._is_pink else ()
        return self._function((observation, mask, steps, noise, carry, self._advice(observation, mask)), self._weights)

    def _step(self, observation: Nest, mask: Nest, elapsed: Nest, noise: tf.Tensor, carry: Nest, advice: Nest) -> Nest:
        policy, (state, drifts) = self._inference.policy, carry
        inputs = PolicyInput(observation, mask, state, tf.zeros([1]), tf.zeros([1], tf.int32), advice=advice)
        noise, next_drifts = drift(drifts, noise, elapsed) if self._is_pink else (noise, ())
        action, sample, state, _, features = policy.step(inputs, noise)
        with full_precision(policy):
            if self._is_pink:  # The episode's earlier noise has shaped its state, so it counts as given.
                log_propensity = policy.log_drifting_propensity(
                    features, inputs, expected_drift(drifts, elapsed), sample
                )
            else:
                log_propensity = policy.log_propensity(features, inputs, noise, sample)
            log_sample_prob = log_propensity
            if policy.codec.continuous_size and not self._is_pink:
                log_sample_prob = policy.log_sample_prob(features, inputs, noise, sample)
        logs = ((), ()) if log_propensity is None else (log_propensity, log_sample_prob)
        return action, sample, *logs, (state, next_drifts)


def _zeros(spec: tf.TensorSpec) -> np.ndarray:
    return np.asarray(tf.zeros(spec.shape, spec.dtype))  # NumPy's own would make a list the number 0.
