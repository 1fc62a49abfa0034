"""The bonus and the auxiliary tasks on ViZDoom, each beside the same agent without it. It needs `vizdoom`."""

import os
from functools import partial

import gymnasium as gym
import keras
import vizdoom
import vizdoom.gymnasium_wrapper
from harness import OUTPUT, Case, main

import tfagents_lite as rl
from tfagents_lite.envs.ids import ATARI_SPACES
from tfagents_lite.learning.tasks.unreal import suitable_tasks

EPOCH, FRAME_SKIP, HOME_SHARE = 25_000, 4, 0.8


def doom(task):
    size = vizdoom.ScreenResolution.RES_160X120
    return gym.make(f"Vizdoom{task}-v1", frame_skip=FRAME_SKIP, screen_resolution=size)


def score_of(task, logs):
    """Of the last 100 episodes of training: their mean return, or in MyWayHome the share that got home."""
    if task == "MyWayHome":  # Home pays 1, and each frame costs 0.0001.
        return logs["episode_return"] + 0.0001 * FRAME_SKIP * logs["episode_length"]
    return logs["episode_return"]


def train(task, steps, make_agent, seed):
    agent, curve = make_agent(seed=seed), []

    def record(epoch, logs):
        curve.append([logs["env_steps"], score_of(task, logs)])
        print(f"{curve[-1][0]:,.0f} steps: {curve[-1][1]:.3g}", flush=True)
        agent.stop_training = task == "MyWayHome" and curve[-1][1] >= HOME_SHARE

    recorder = keras.callbacks.LambdaCallback(on_epoch_end=record)
    agent.fit(partial(doom, task), steps, epochs=steps // EPOCH, callbacks=[recorder], keep="last", verbose=0)
    return {"score": curve[-1][1], "curve": curve}


def with_rnd(seed, **options):
    return rl.PPO(seed=seed, intrinsic=rl.RND(**options))


def unreal_without(left_out, seed):
    tasks = suitable_tasks(ATARI_SPACES)  # Any screen with a choice of actions gets all three.
    return rl.UNREAL(seed=seed, auxiliary=[task for task in tasks if not isinstance(task, left_out)])


PPOS = {"PPO": rl.PPO, "PPO + RND": with_rnd, "RANDAL": rl.RANDAL}
BARE = {"no habituation": partial(with_rnd, habituation=False)}
A2CS = {"A2C": rl.A2C, "UNREAL": rl.UNREAL}
for kind in (rl.PixelControl, rl.RewardPrediction, rl.ValueReplay):
    A2CS[f"no {kind.__name__}"] = partial(unreal_without, kind)
TASKS = [("MyWayHome", 1_000_000, PPOS | BARE), ("HealthGatheringSupreme", 400_000, A2CS | PPOS)]
CASES = [
    Case(task, label, partial(train, task, steps, make_agent), seeds=3)
    for task, steps, agents in TASKS
    for label, make_agent in agents.items()
]

if __name__ == "__main__":
    OUTPUT.mkdir(exist_ok=True)
    os.chdir(OUTPUT)  # ViZDoom leaves its settings in the working folder.
    main("doom", CASES)
