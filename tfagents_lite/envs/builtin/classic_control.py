"""In-graph twins of Gymnasium's classic-control envs. A state is the float32 `[B, n]` of Gymnasium's own."""

import math

import tensorflow as tf
from gymnasium.envs.registration import load_env_creator

from tfagents_lite.envs.graph_env import GraphEnv

_Step = tuple[tf.Tensor, tf.Tensor, tf.Tensor]
_PACKAGE = "gymnasium.envs.classic_control"


class _Twin(GraphEnv):
    env_id: str
    entry_point: str
    """With `max_episode_steps`, what Gymnasium itself registers under the id."""
    start_low: tuple[float, ...]
    start_high: tuple[float, ...]

    def __init__(self) -> None:
        original = load_env_creator(self.entry_point)()
        self.observation_space, self.action_space = original.observation_space, original.action_space

    def reset(self, count: int, seed: tf.Tensor) -> tf.Tensor:
        return tf.random.stateless_uniform([count, len(self.start_low)], seed, self.start_low, self.start_high)

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        return state


def _wrap(angle: tf.Tensor) -> tf.Tensor:
    return (angle + math.pi) % (2 * math.pi) - math.pi


class CartPole(_Twin):
    """A pole on a cart (Barto, Sutton and Anderson 1983), by explicit Euler steps of 20 ms."""

    env_id, start_low, start_high = "CartPole-v1", (-0.05,) * 4, (0.05,) * 4
    entry_point, max_episode_steps = f"{_PACKAGE}.cartpole:CartPoleEnv", 500

    def step(self, state: tf.Tensor, action: tf.Tensor, seed: tf.Tensor) -> _Step:
        gravity, pole_mass, total_mass, half_length = 9.8, 0.1, 1.1, 0.5
        _, speed, angle, spin = tf.unstack(state, axis=1)
        sin, cos = tf.sin(angle), tf.cos(angle)
        force = 20.0 * tf.cast(action, tf.float32) - 10.0
        push = (force + pole_mass * half_length * spin * spin * sin) / total_mass
        spin_rate = (gravity * sin - cos * push) / (half_length * (4 / 3 - pole_mass * cos * cos / total_mass))
        speed_rate = push - pole_mass * half_length * spin_rate * cos / total_mass
        state += 0.02 * tf.stack([speed, speed_rate, spin, spin_rate], axis=1)
        fell = (tf.abs(state[:, 0]) > 2.4) | (tf.abs(state[:, 2]) > math.radians(12))
        return state, tf.ones_like(speed), fell


class Acrobot(_Twin):
    """Two unit links with a motor at the joint (Sutton 1996), by Runge-Kutta steps of 200 ms."""

    env_id, start_low, start_high = "Acrobot-v1", (-0.1,) * 4, (0.1,) * 4
    entry_point, max_episode_steps = f"{_PACKAGE}.acrobot:AcrobotEnv", 500

    def step(self, state: tf.Tensor, action: tf.Tensor, seed: tf.Tensor) -> _Step:
        torque, seconds = tf.cast(action, tf.float32) - 1, 0.2
        first = self._rates(state, torque)
        second = self._rates(state + seconds / 2 * first, torque)
        third = self._rates(state + seconds / 2 * second, torque)
        fourth = self._rates(state + seconds * third, torque)
        state += seconds / 6 * (first + 2 * second + 2 * third + fourth)
        angles, top_spins = _wrap(state[:, :2]), tf.constant([4 * math.pi, 9 * math.pi])
        spins = tf.clip_by_value(state[:, 2:], -top_spins, top_spins)
        reached = -tf.cos(angles[:, 0]) - tf.cos(angles[:, 0] + angles[:, 1]) > 1
        return tf.concat([angles, spins], axis=1), tf.where(reached, 0.0, -1.0), reached

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        upper, lower, *spins = tf.unstack(state, axis=1)
        return tf.stack([tf.cos(upper), tf.sin(upper), tf.cos(lower), tf.sin(lower), *spins], axis=1)

    @staticmethod
    def _rates(state: tf.Tensor, torque: tf.Tensor) -> tf.Tensor:
        """The equations of motion with masses, lengths and inertias of 1, and centres of mass at 0.5."""
        upper, lower, upper_spin, lower_spin = tf.unstack(state, axis=1)
        sin, cos = tf.sin(lower), tf.cos(lower)
        inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
        lower_pull = 4.9 * tf.sin(upper + lower)
        upper_pull = 14.7 * tf.sin(upper) + lower_pull - sin * lower_spin * (0.5 * lower_spin + upper_spin)
        drive = torque + coupling / inertia * upper_pull - 0.5 * upper_spin * upper_spin * sin - lower_pull
        lower_rate = drive / (1.25 - coupling * coupling / inertia)
        upper_rate = -(coupling * lower_rate + upper_pull) / inertia
        return tf.stack([upper_spin, lower_spin, upper_rate, lower_rate], axis=1)


class MountainCar(_Twin):
    """An underpowered car in a valley (Moore 1990)."""

    env_id, start_low, start_high = "MountainCar-v0", (-0.6, 0.0), (-0.4, 0.0)
    entry_point, max_episode_steps = f"{_PACKAGE}.mountain_car:MountainCarEnv", 200

    def step(self, state: tf.Tensor, action: tf.Tensor, seed: tf.Tensor) -> _Step:
        state, arrived = self._drive(state, 0.001 * (tf.cast(action, tf.float32) - 1), goal=0.5)
        return state, -tf.ones_like(state[:, 0]), arrived

    @staticmethod
    def _drive(state: tf.Tensor, push: tf.Tensor, goal: float) -> tuple[tf.Tensor, tf.Tensor]:
        position, speed = tf.unstack(state, axis=1)
        speed = tf.clip_by_value(speed + push - 0.0025 * tf.cos(3 * position), -0.07, 0.07)
        position = tf.clip_by_value(position + speed, -1.2, 0.6)
        speed = tf.where(position <= -1.2, tf.maximum(speed, 0.0), speed)
        return tf.stack([position, speed], axis=1), (position >= goal) & (speed >= 0)


class MountainCarContinuous(MountainCar):
    """The same car with a throttle that costs fuel."""

    env_id = "MountainCarContinuous-v0"
    entry_point, max_episode_steps = f"{_PACKAGE}.continuous_mountain_car:Continuous_MountainCarEnv", 999

    def step(self, state: tf.Tensor, action: tf.Tensor, seed: tf.Tensor) -> _Step:
        throttle = action[:, 0]
        state, arrived = self._drive(state, 0.0015 * tf.clip_by_value(throttle, -1.0, 1.0), goal=0.45)
        return state, tf.where(arrived, 100.0, 0.0) - 0.1 * throttle * throttle, arrived


class Pendulum(_Twin):
    """A unit rod to swing up, by semi-implicit Euler steps of 50 ms."""

    env_id, start_low, start_high = "Pendulum-v1", (-math.pi, -1.0), (math.pi, 1.0)
    entry_point, max_episode_steps = f"{_PACKAGE}.pendulum:PendulumEnv", 200

    def step(self, state: tf.Tensor, action: tf.Tensor, seed: tf.Tensor) -> _Step:
        angle, spin = tf.unstack(state, axis=1)
        torque = tf.clip_by_value(action[:, 0], -2.0, 2.0)
        cost = tf.square(_wrap(angle)) + 0.1 * spin * spin + 0.001 * torque * torque
        spin = tf.clip_by_value(spin + 0.05 * (15 * tf.sin(angle) + 3 * torque), -8.0, 8.0)
        return tf.stack([angle + 0.05 * spin, spin], axis=1), -cost, tf.zeros_like(cost, tf.bool)

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        angle, spin = tf.unstack(state, axis=1)
        return tf.stack([tf.cos(angle), tf.sin(angle), spin], axis=1)


TWINS = {twin.env_id: twin for twin in (CartPole, Acrobot, MountainCar, MountainCarContinuous, Pendulum)}
