"""A count-based bonus and an inverse-dynamics loss, added to PPO through the two public seams."""

import keras
import tensorflow as tf

import tfagents_lite as rl


@keras.saving.register_keras_serializable("example")
class CountBonus(rl.RewardStream):
    """Pays 1 / sqrt(1 + visits) for each cell of a one-hot observation."""

    def setup(self, env_spaces):
        self.visits = self.add_weight(shape=env_spaces.observation.shape, initializer="zeros", trainable=False)

    def rewards(self, trajectory):
        cells = trajectory.next_observation  # [steps, envs, cells]
        self.visits.assign_add(tf.reduce_sum(cells, axis=[0, 1]))
        return tf.reduce_sum(cells * tf.math.rsqrt(self.visits + 1), axis=-1)


@keras.saving.register_keras_serializable("example")
class InverseDynamics(rl.AuxiliaryTask):
    """Tells which action was taken from the features before and after it."""

    def setup(self, policy):
        self.head = keras.layers.Dense(int(policy.env_spaces.action.n))
        self.head.build((None, 2 * policy.feature_size))

    def loss(self, policy, trajectory):
        steps = rl.fold_batch(trajectory)  # [steps * envs, ...]
        features = tf.concat([policy.features(steps.inputs), policy.features(steps.successor)], axis=-1)
        errors = keras.losses.sparse_categorical_crossentropy(steps.action, self.head(features), from_logits=True)
        return tf.reduce_mean(errors)


if __name__ == "__main__":
    env = rl.envs.DeepSea(10)
    agent = rl.PPO(seed=0, intrinsic=CountBonus(weight=0.5, episodic=False), auxiliary=[InverseDynamics(weight=0.1)])
    logs = agent.fit(env, 100_000, epochs=5).history
    print(f"bonus {logs['intrinsic_reward'][-1]:.3f}, task loss {logs['inverse_dynamics_loss'][-1]:.3f}")
    print(agent.evaluate(env, episodes=1))
