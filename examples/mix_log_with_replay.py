"""Fills a quarter of each of DQN's batches from a log of a rule, which shows it a goal that it would not find."""

import tfagents_lite as rl


def swing(observation):
    """Pushes the way that the car is moving."""
    return 2 if observation[1] >= 0 else 0


LOG = rl.Log.record(swing, "MountainCar-v0", episodes=50, seed=0)


class MixedLearner(rl.DQN.learner):
    def experience(self):
        return rl.Mix(super().experience(), rl.DataSet(self, LOG), share=0.25)


class MixedDQN(rl.DQN):
    learner = MixedLearner


if __name__ == "__main__":
    for kind in (rl.DQN, MixedDQN):
        agent = kind(seed=0)
        agent.fit("MountainCar-v0", 30_000, verbose=0)
        print(f"{kind.__name__}: return {agent.evaluate('MountainCar-v0', seed=0).mean:.0f}")
