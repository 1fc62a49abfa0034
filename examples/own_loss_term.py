"""Adds a term to PPO's loss: a penalty on actions that change quickly from one observation to the next."""

import tensorflow as tf

import tfagents_lite as rl


class SmoothSettings(rl.PPO.learner.settings_type):
    smoothness: float = rl.setting(0.1, rl.checks.number(0))


class SmoothLearner(rl.PPO.learner):
    settings_type = SmoothSettings

    def loss(self, batch):
        steps = batch.folded()
        now, later = (self.policy.actor(self.policy.features(x)) for x in (steps.inputs, steps.successor))
        jerk = batch.mean(tf.reduce_sum(tf.square(later - now), axis=1))
        self.log(jerk=jerk)
        return super().loss(batch) + self.settings.smoothness * jerk


class SmoothPPO(rl.PPO):
    learner = SmoothLearner


if __name__ == "__main__":
    for smoothness in (0.0, 1.0):
        agent = SmoothPPO(seed=0, smoothness=smoothness)
        logs = agent.fit("Pendulum-v1", 200_000, verbose=0).history
        score = agent.evaluate("Pendulum-v1", seed=0).mean
        print(f"smoothness={smoothness}: return {score:.0f}, jerk {logs['jerk'][-1]:.3f}")
