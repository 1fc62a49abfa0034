"""tfagents_lite's side of the speed benchmark."""

import functools
import inspect

import gymnasium as gym
import numpy as np
import zoo
from protocol import main, throughput, time_to_solve

import tfagents_lite as rl

PLAIN = {"seed": 0, "normalize_observations": False}


def trainer(agent, env, num_envs=None):
    def train(steps):
        before = agent.env_steps
        agent.fit(env, steps, num_envs=num_envs, epochs=1, verbose=0)
        return agent.env_steps - before

    return train


def ppo(env, num_envs, steps, **more):
    shape = {"rollout_steps": 128, "update_epochs": 4, "batch_size": 32 * num_envs}
    agent = rl.PPO(normalize_rewards=False, **shape, **PLAIN, **more)
    return throughput(trainer(agent, env, num_envs), steps, warm_up=128 * num_envs)


def dqn(env, steps, rollout_steps=None):
    shape = {"hidden_units": (64, 64), "batch_size": 64, "train_every": 4, "gradient_steps": 1, "warmup_steps": 100}
    shape["rollout_steps"] = rollout_steps
    if "normalize_rewards" in inspect.signature(rl.DQN).parameters:  # A checkout that --beside names may lack it.
        shape["normalize_rewards"] = False
    agent = rl.DQN(double=False, dueling=False, layer_norm=False, n_step=1, target_update_every=500, **shape, **PLAIN)
    return throughput(trainer(agent, env, 1), steps, warm_up=1024)


def sac(rollout_steps=None):
    shape = {"hidden_units": (256, 256), "batch_size": 256, "train_every": 1, "gradient_steps": 1, "warmup_steps": 100}
    shape["rollout_steps"] = rollout_steps
    return throughput(trainer(rl.SAC(**shape, **PLAIN), lambda: gym.make("Pendulum-v1"), 1), 1008, warm_up=1008)


def solve(seed):
    agent = rl.PPO(seed=seed)
    return time_to_solve(trainer(agent, "CartPole-v1"), agent.predict)


def race(task, seed):
    agent, race = getattr(rl, task.agent)(seed=seed), zoo.Race(task)
    import keras

    def check(epoch, logs):
        agent.stop_training = race.is_won(agent.predict)

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=check)]
    agent.fit(task.env, task.steps, epochs=zoo.CHECKS, callbacks=callbacks, verbose=0)
    race.finish()


def in_bfloat16(workload):
    def run(*arguments):
        rl._import_tensorflow()
        import keras

        keras.config.set_dtype_policy("mixed_bfloat16")
        workload(*arguments)

    return run


def env_alone(env_id, num_envs, steps):
    """The envs with no agent, through the stepper that training uses."""
    from tfagents_lite.envs.opening import open_stepper

    envs = open_stepper(env_id, num_envs, None, masked=False)
    actions = gym.vector.utils.batch_space(envs.env_spaces.action, num_envs)
    drawn = np.array([actions.sample() for _ in range(steps // num_envs)])
    envs.reset(0)
    return throughput(lambda count: num_envs * len([envs.step(x) for x in drawn[: count // num_envs]]), steps, 64)


def atari():
    """The games are opened once, as SB3's are. Each `fit` still seeds them, which reloads them, so it is a long one."""
    from tfagents_lite.envs.opening import open_stepper

    has_choice = "cnn" in inspect.signature(rl.PPO).parameters  # A checkout that --beside names may lack it.
    return ppo(open_stepper("ALE/Pong-v5", 8, None, False).envs[0], 8, 8192, **{"cnn": "nature"} if has_choice else {})


def host_cartpole():
    return gym.make("CartPole-v1")


main(
    {
        "ppo": lambda: ppo(host_cartpole, 8, 51_200),
        "ppo-in-graph": lambda num_envs, steps=409_600: ppo("CartPole-v1", num_envs, steps),
        "dqn": lambda *rollout_steps: dqn(host_cartpole, 8000, *rollout_steps),
        "dqn-in-graph": lambda: dqn("CartPole-v1", 40_000),
        "sac": sac,
        "atari": atari,
        "sac-bfloat16": in_bfloat16(sac),
        "atari-bfloat16": in_bfloat16(atari),
        "solve": solve,
        **{name: functools.partial(race, task) for name, task in zoo.TASKS.items()},
        "cartpole-alone": lambda num_envs: env_alone("CartPole-v1", num_envs, 20_000),
        "pendulum-alone": lambda: env_alone("Pendulum-v1", 1, 5000),
        "pong-alone": lambda: env_alone("ALE/Pong-v5", 8, 1024),
    }
)
