"""What an algorithm provides: a policy, and the loss of a batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tfagents_lite.compiling import graph
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.context import Context
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.ever_legal import EverLegal
from tfagents_lite.core.trajectory import Nest, PolicyInput, Rollout, Trajectory, fold_batch
from tfagents_lite.learning.guidance.leash import Leash
from tfagents_lite.learning.minimizer import Adam, Minimizer
from tfagents_lite.learning.rewards.constraint import Constraint
from tfagents_lite.learning.rewards.env_reward import EnvReward, ScaledReward
from tfagents_lite.learning.rewards.streams import RewardStream, Streams
from tfagents_lite.learning.settings import LiveSettings, ReplaySettings, Settings, StoreSettings
from tfagents_lite.learning.tasks.base import AuxiliaryTasks
from tfagents_lite.models.guide import Guide
from tfagents_lite.models.guided import Guided, GuidedActorCritic
from tfagents_lite.models.normalization import forget, review_normalizers
from tfagents_lite.models.policy import Choice, Policy
from tfagents_lite.models.target_network import TargetNetwork
from tfagents_lite.models.torso import Torso
from tfagents_lite.replay.experience import Experience, ReplayedRollouts, ReplayedTransitions
from tfagents_lite.replay.hindsight import HindsightTransitions
from tfagents_lite.schedules import Schedule
from tfagents_lite.system import private

MAIN = "main"
_notes: ContextVar[dict[str, tf.Tensor] | None] = ContextVar("notes", default=None)


class Learner(keras.Layer):
    """An algorithm, with all of an agent's weights. A subclass writes `setup` and `loss`.

    Its methods are traced into the training program, so they are written in TensorFlow ops.

    Attributes:
        settings: the agent's arguments. While tracing, a float or a schedule reads as a tensor.
        torso: the normaliser, the encoder and the memory that the settings ask for.
        streams: the env's reward, the `intrinsic` ones and the constraints. Values have an axis of `streams.count`.
        context: noise, and the step count.
    """

    settings_type: ClassVar[type[Settings]] = Settings
    policy: Policy
    guide: Guide | None = None
    """What it starts from. See `follow`."""
    leash: Leash
    learns_as_taken = False
    """Whether its actor learns through the blend with a guide's numbers, as it does if it calls `as_taken`."""
    whole_episodes = False
    """Whether a rollout is whole episodes end to end, `[N, 1, ...]`, with an N that varies."""

    def __init__(self, settings: Settings, env_spaces: EnvSpaces, context: Context) -> None:
        super().__init__(name="learner")
        self.settings: Any = LiveSettings(settings, context)
        self.env_spaces, self.context = env_spaces, context
        self.on_policy = not isinstance(settings, StoreSettings)
        streams = [self.main_stream(), *settings.further_streams]
        self.streams = Streams(streams, env_spaces, context, settings.gamma, self._constraints(settings))
        self.torso = Torso(env_spaces, settings)
        readers = [settings.encoder, settings.auxiliary, settings.hindsight, env_spaces.lists]
        is_plain = type(self).__module__.startswith("tfagents_lite.") and [type(x) for x in streams] == [EnvReward]
        if is_plain and not any(readers):  # Any other part is given observations as the env gave them.
            self.torso.joiner = self.torso.trunk.preprocessor.joiner
        self.setup()
        if not isinstance(getattr(self, "policy", None), Policy):
            raise TypeError(f"{type(self).__name__}.setup must set self.policy to an rl.Policy.")
        self.ever_legal = EverLegal(env_spaces, bool(self.policy.mask_size))
        trained = self.optimized()
        self.tasks = AuxiliaryTasks(settings.auxiliary, self.policy, context, settings.gamma, settings.auxiliary_replay)
        trained[MAIN] = [*trained[MAIN], self.tasks]
        self.minimizers = {
            name: Minimizer(self._make_optimizer(), trained[name], context, f"{name}_optimizer")
            for name in sorted(trained, key=lambda name: name != MAIN)
        }
        self.built = True

    # What an algorithm writes

    def setup(self) -> None:
        """Sets `self.policy`, on `self.torso`, and builds any other layers."""
        raise NotImplementedError(f"{type(self).__name__} must write setup.")

    def prepare(self, batch: Batch) -> Batch:
        """Adds what takes no gradient, such as targets, once for each batch."""
        return batch

    def loss(self, batch: Batch) -> tf.Tensor:
        """The scalar that the main optimiser minimises."""
        raise NotImplementedError(f"{type(self).__name__} must write loss.")

    def update(self, batch: Batch) -> None:
        """Learns from a prepared batch: by default in one gradient step."""
        self.minimize(lambda: self.loss(batch))

    def learn_from_log(self, batch: Batch) -> None:
        """Learns from replayed transitions of a log, where no action can be tried out. By default, as in an env."""
        self.update(self.prepare(batch))

    def optimized(self) -> dict[str, Sequence[Any]]:
        """The layers and weights of each optimiser, by name. By default "main" has all."""
        return {MAIN: [*(x for x in private.own_weights(self) if x.trainable), *self._networks()]}

    def experience(self) -> Experience:
        """Where its batches come from, in an env. By default that follows from the kind of its settings."""
        settings = self.settings.given
        if isinstance(settings, ReplaySettings):
            return HindsightTransitions(self) if settings.hindsight else ReplayedTransitions(self)
        if isinstance(settings, StoreSettings) and settings.replay_capacity:
            return ReplayedRollouts(self)
        return Experience(self)

    def default_optimizer(self) -> keras.Optimizer:
        return Adam(epsilon=1e-5)

    def between_rollouts(self) -> None:
        """Called before the first rollout and after each one's updates, for what follows the step count."""

    # What an algorithm calls

    def minimize(self, loss_function: Callable[[], tf.Tensor], optimizer: str = MAIN) -> None:
        """One gradient step. It adds the layers' own losses, and to the main loss the auxiliary tasks'."""
        settings, minimizer = self.settings, self.minimizers[optimizer]

        def total_loss() -> tf.Tensor:
            private.clear_losses(self)
            loss = loss_function()
            if not tf.is_tensor(loss) or loss.shape.rank != 0:
                raise ValueError(f"{type(self).__name__}'s loss must be a scalar tensor, not {loss!r}.")
            loss += _sum({id(x): x for x in self._layer_losses()}.values())
            return loss + self.tasks.loss(self.policy) + _sum(self.tasks.losses) if optimizer == MAIN else loss

        # A constant rate is left alone, and the factor holds only during the step, so that callbacks can set it.
        rate, scaled = minimizer.optimizer.learning_rate, settings.given.learning_rate_factor != 1
        if optimizer != MAIN and isinstance(rate, keras.Variable):
            rate.assign(self.optimizer.learning_rate)
        elif isinstance(settings.given.learning_rate, Schedule):
            rate.assign(tf.where(self.context.rate_is_scheduled, settings.learning_rate, rate.value))
        if scaled:
            unscaled = tf.identity(rate)
            applies = self.context.rate_is_scheduled | isinstance(settings.given.learning_rate_factor, float)
            rate.assign(unscaled * tf.where(applies, settings.learning_rate_factor, 1.0))
        if self.context.rate_share is not None and isinstance(rate, keras.Variable):
            unscaled, scaled = unscaled if scaled else tf.identity(rate), True
            rate.assign(rate * self.context.rate_share)
        loss = minimizer.step(total_loss, settings.max_grad_norm)
        if scaled:
            rate.assign(unscaled)
        self.log(**{"loss" if optimizer == MAIN else f"{optimizer}_loss": loss})

    def as_taken(self, action: tf.Tensor, inputs: PolicyInput) -> tf.Tensor:
        """What the env would get if the policy chose these flat Box actions for inputs `[T, B, ...]`: with
        `start_from`, a blend. A critic that is asked about those stays near the actions that it has seen."""
        acting = self.acting_policy()
        return acting.blend(action, self.guide.act(fold_batch(inputs))) if self.guide and acting.blends else action

    def every(self, updates: int, body: Callable[[], Any]) -> None:
        """Calls `body` if the main optimiser's latest step was its first, or a multiple of `updates` after that."""
        graph.when(tf.equal((self.optimizer.iterations - 1) % updates, 0), body)

    def log(self, **scalars: Any) -> None:
        """Adds to the epoch's logs, which show the mean of each."""
        if "q_value" in scalars:
            scalars["q_value"] += self.policy.value_offset
        self.context.log(**scalars)

    def note(self, **tensors: tf.Tensor) -> None:
        """Hands tensors to whoever is `taking_notes`. Prioritised replay takes `td_error`, one for each step."""
        if (notes := _notes.get()) is not None:
            notes.update(tensors)

    @contextmanager
    def taking_notes(self) -> Iterator[dict[str, tf.Tensor]]:
        """Yields a dict that receives what is noted within the block."""
        notes: dict[str, tf.Tensor] = {}
        token = _notes.set(notes)
        try:
            yield notes
        finally:
            _notes.reset(token)

    @property
    def optimizer(self) -> keras.Optimizer:
        return self.minimizers[MAIN].optimizer

    # How it meets its data

    def main_stream(self) -> RewardStream:
        settings = self.settings
        time_limit = self.env_spaces.time_limit if settings.append_time else None
        normalizes = settings.normalize_rewards
        centres = normalizes or settings.has_bonus  # A bonus turns scaling off, but not the harm of a constant.
        return EnvReward(settings.gamma, settings.clip_rewards, normalizes, not self.on_policy, time_limit, centres)

    def replay_settings(self, **changes: Any) -> LiveSettings:
        """Its own settings of a replay, and the usual ones for those that it lacks."""
        own = {name: x for name, x in self.settings.given.as_dict().items() if name in ReplaySettings.names()}
        return LiveSettings(ReplaySettings(**own | changes), self.context)

    def collector(self, num_envs: int) -> Policy:
        """The policy that acts while training."""
        return self.policy

    def follow(self, guide: Guide | None, episodes: Any) -> None:
        """Keeps near `guide` from now on, or near none. The returns in `episodes` say how near."""
        if self.guide:
            del self.guide, self.leash
        if guide:
            self.guide, self.leash = guide, Leash(guide, self.context, episodes, len(self.streams.constraints))
        acting = self.guided(self.policy)
        self._acting_policy = lambda: acting  # A function, so that Keras does not take it for a part of this layer.

    def guided(self, policy: Policy) -> Any:
        if not self.guide:
            return policy
        # A policy that is its own guide has learnt its numbers as actions.
        spreads = self.learns_as_taken and self.guide.kind != "self"
        return (GuidedActorCritic if self.on_policy else Guided)(policy, self.guide, spreads)

    def acting_policy(self) -> Any:
        """What `predict` and an export use: `policy`, kept near the guide if there is one."""
        return self._acting_policy() if self.guide else self.policy

    def resume(self) -> None:
        """Called eagerly at each `fit`, after the callbacks have restored what they will."""

    def receive(self, rollout: Rollout) -> Batch:
        """A fresh rollout as a batch, once the streams and the tasks have seen it."""
        trajectory = rollout.trajectory._replace(terminated=self.endings(rollout))
        self.ever_legal.add(trajectory.inputs.action_mask)
        self.check_floor(fold_batch(trajectory))
        had_scale = not self.on_policy and self.streams.all[0].has_scale()
        rewards = self.streams.rewards(trajectory)
        if had_scale is not False:
            has_learnt = had_scale & (self.optimizer.iterations > 0)
            self.rescale_values(tf.where(has_learnt, self.policy.value_scale / self.streams.scale(), 1.0))
        self.policy.value_scale.assign(self.streams.scale())
        # Tasks see the reward that the first critic learns, before a scale that will have moved on.
        self.tasks.observe(trajectory._replace(reward=rewards[..., 0] * self.policy.value_scale, extras=()))
        following = tf.nest.map_structure(
            lambda rows, last: tf.concat([rows[1:], last[None]], 0), trajectory.inputs, rollout.following
        )
        batch = Batch.of(trajectory, rewards=rewards, following=following)
        if tf.is_tensor(rollout.log_propensity):
            batch.extras["log_propensity"] = rollout.log_propensity
        return batch

    def check_floor(self, steps: Trajectory) -> None:
        """Shows the reward's bounds which of some folded steps the greedy policy would take."""
        policy, stream = self.policy, self.streams.all[0]

        def were_greedy() -> tf.Tensor:
            greedy = Choice(*policy.choose(self.torso.step(steps.inputs)[0], steps.inputs, None)).sample
            if self.env_spaces.picks:
                return tf.reduce_all(tf.reshape(tf.equal(steps.action, greedy), [-1, self.env_spaces.picks]), axis=1)
            gaps = policy.codec.features(steps.action) - policy.codec.features(greedy)
            distances = tf.reduce_sum(tf.square(gaps), axis=1)
            return distances <= tf.reduce_mean(distances)  # No explored number is exactly the greedy one.

        if isinstance(stream, EnvReward) and stream.return_scale and not stream.clip:
            stream.bounds.notice_costs(stream.centred(steps), were_greedy, self.optimizer.iterations > 0)

    def update_statistics(self, observation: Nest) -> None:
        """Shows a rollout's folded observations to the normalisers."""
        self.torso.trunk.update_statistics(observation)

    def review(self) -> None:
        """Called eagerly now and then, to fit the normalisers of observations and rewards to what they have seen."""
        for part in private.children(self):
            if part is not self.guide:  # Its clone has learnt from the inputs as they are.
                review_normalizers(part)
        if isinstance(stream := self.streams.all[0], EnvReward) and stream.review():
            self.policy.value_scale.assign(stream.scale())
            self.policy.value_offset.assign(stream.value_offset())

    def forget(self, memory: float) -> None:
        """Its running statistics go on as if they had seen at most so many steps."""
        forget(self.torso, memory)
        forget(self.streams, memory)

    def follow_gamma(self, earlier: float) -> None:
        """For an agent that learnt with another discount, under which a constant in the rewards had another value."""
        if isinstance(stream := self.streams.all[0], EnvReward):
            stream.follow_gamma(earlier)
            self.policy.value_offset.assign(stream.value_offset())

    def tolerates_lag(self) -> bool:
        """Whether it can learn from steps that an older policy took."""
        return not self.on_policy

    def online_refusals(self) -> dict[str, Any]:
        """For each option that a live system cannot serve: the reason, if the option is on."""
        settings = self.settings
        return {
            "previous_action_reward": settings.previous_action_reward and "the previous reward may not have come yet",
            "hindsight": settings.hindsight and "there is no env to say what other goals would earn",
            "append_time": settings.append_time and "a live system has no time limit",
            "constraints": settings.constraints and "a live system has no info, and no greedy episodes to judge by",
            "a stream with info_keys": self.streams.info_keys and "a live system has no info",
        }

    def endings(self, rollout: Rollout) -> tf.Tensor:
        """The steps after which nothing is bootstrapped."""
        return rollout.trajectory.terminated

    def rescale_values(self, factor: tf.Tensor) -> None:
        """Keeps what has been learnt, in the env's units, as the scale of rewards moves (van Hasselt et al. 2016)."""
        for variable, is_value, _ in self._value_weights():
            variable.assign(variable * tf.where(is_value, factor, 1.0))

    def shift_values(self, offset: float) -> None:
        """Adds to every value of the env's rewards, in the units that it is learnt in."""
        for variable, is_value, is_bias in self._value_weights():
            variable.assign_add(tf.where(is_value & is_bias, offset, tf.zeros_like(variable)))

    def _constraints(self, settings: Settings) -> list[Constraint]:
        gamma, by_step = settings.gamma, not self.on_policy

        def reward_size() -> ScaledReward | None:
            if settings.normalize_rewards:
                return None
            return ScaledReward(gamma, settings.clip_rewards, True, by_step, name="reward_size")

        return [Constraint(*item, gamma, by_step, reward_size()) for item in (settings.constraints or {}).items()]

    def _value_weights(self) -> Iterator[tuple[keras.Variable, Any, bool]]:
        """The last weights before a value, and their copies in target networks."""
        pairs = [pair for x in private.layers_in(self) if isinstance(x, TargetNetwork) for pair in x.pairs()]
        for layer, is_value in self.policy.value_outputs():
            for weight in layer.trainable_weights:
                for variable in [weight, *(copy for original, copy in pairs if original is weight)]:
                    yield variable, is_value, isinstance(layer, keras.layers.Dense) and weight is layer.bias

    def _networks(self) -> list[keras.Layer]:
        return [x for x in private.children(self) if not isinstance(x, Streams | AuxiliaryTasks | Minimizer | Guide)]

    def _layer_losses(self) -> list[tf.Tensor]:
        """Of regularisers and `add_loss`. Each layer counts once, though the torso is part of the policy too."""
        layers = {id(x): x for network in self._networks() for x in private.layers_in(network)}.values()
        weights = [x for layer in layers for x in private.own_weights(layer) if x.trainable and x.regularizer]
        return [*(loss for x in layers for loss in private.own_losses(x)), *(x.regularizer(x) for x in weights)]

    def _make_optimizer(self) -> keras.Optimizer:
        """The user's optimiser, or a copy if that is in use, or else the default."""
        optimizer = self.settings.optimizer or self.default_optimizer()
        if optimizer.built:
            optimizer = type(optimizer).from_config(optimizer.get_config())
        if self.settings.learning_rate is not None:
            optimizer.learning_rate = self.settings.learning_rate
        if self.settings.given.learning_rate_factor != 1 and not isinstance(optimizer.learning_rate, keras.Variable):
            raise ValueError("learning_rate_factor cannot scale an optimizer's own schedule: use one of them.")
        return optimizer


def _sum(losses: Any) -> Any:
    return sum(tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in losses)
