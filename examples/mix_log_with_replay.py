"""Fills a quarter of each of DQN's batches from a log, whose one episode shows a goal that is hard to find."""

import gymnasium as gym

import tfagents_lite as rl


def make_env():
    return gym.make("FrozenLake8x8-v1", is_slippery=False)


def along_the_edge(cell):
    """Right, and then down."""
    return 2 if cell % 8 < 7 else 1


LOG = rl.Log.record(along_the_edge, make_env, episodes=1, seed=0)


class MixedLearner(rl.DQN.learner):
    def experience(self):
        return rl.Mix(super().experience(), rl.DataSet(self, LOG), share=0.25)


class MixedDQN(rl.DQN):
    learner = MixedLearner


if __name__ == "__main__":
    for kind in (rl.DQN, MixedDQN):
        agent = kind(seed=0)
        agent.fit(make_env, 8000, verbose=0)
        print(f"{kind.__name__} reaches the goal in {agent.evaluate(make_env).mean:.0%} of its episodes")
