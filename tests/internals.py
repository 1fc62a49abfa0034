"""The tests' one way into an agent, for what no public name shows. When the insides move, only this file follows."""

import dataclasses
import functools

from tfagents_lite.envs.opening import open_batch
from tfagents_lite.learning.trainer import Trainer
from tfagents_lite.runners.episodes import EpisodeWindow
from tfagents_lite.sources.env import make_runner


def build(agent, env_spaces):
    """Gives the agent its networks without an env, as loading does."""
    agent.build_from_config(env_spaces.to_json())
    return agent


def learner_of(agent):
    return agent.built_learner


def trainer_of(agent):
    return agent._trainer


def experience_of(agent):
    return trainer_of(agent).experience


def replay_of(agent):
    """The ring of raw steps."""
    return experience_of(agent).buffer.ring


def replayed_batch(agent):
    """A batch as the next update would draw it."""
    return experience_of(agent).sample(None)


def replay_arrays(agent):
    """All that `save(replay=True)` stores."""
    return list(trainer_of(agent).replay_arrays().values())


def last_relabelled_step(agent):
    """The number of the latest replayed step for which hindsight has found goals."""
    return int(experience_of(agent)._tables["number"].numpy().max())


def run_eagerly(agent):
    """For a loaded agent whose few steps take less time than compiling would."""
    learner_of(agent).settings.given = dataclasses.replace(agent.settings, run_eagerly=True)


def memory_of(actor):
    return actor._state[0]


def rollout_size(live):
    """How many answers an `online` loop gathers for one update."""
    return live._source.rollout_size


def started_runner(agent, env, num_envs, steps):
    """What collects the agent's rollouts of `steps` steps in each env."""
    envs = open_batch(env, num_envs, None, agent.settings.action_mask)
    runner = make_runner(trainer_of(build(agent, envs.env_spaces)), envs, EpisodeWindow(), steps)
    runner.start()
    return runner


def intercept_rollouts(monkeypatch, intercept):
    """Each rollout of an eager agent goes to `intercept(policy, rollout, learn)`, and is learnt from by `learn()`."""
    learn = Trainer.learn

    def intercepted(trainer, rollout):
        intercept(trainer.learner.policy, rollout, functools.partial(learn, trainer, rollout))

    monkeypatch.setattr(Trainer, "learn", intercepted)
