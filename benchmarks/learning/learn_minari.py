"""BC and IQL beside d3rlpy, on logs of a half-trained PPO agent and of a mix with an expert, read through Minari."""

import functools
import os
import time
import warnings

import experts
import gymnasium as gym
import keras
import minari
import numpy as np
from harness import OUTPUT, Case, main
from minari.data_collector import EpisodeBuffer
from peers import run_peer

import tfagents_lite as rl

ROWS, UPDATES = 100_000, 5000
PEER = ["d3rlpy==2.8.1", "mujoco", "box2d", "pygame-ce", "imageio"]
os.environ["MINARI_DATASETS_PATH"] = str(OUTPUT / "minari")


def episodes_of(env, stage, rows):
    """Sampled actions, as while training."""
    agent = experts.trained(env, stage)
    length = agent.evaluate(env, 10, seed=0, deterministic=False).lengths.mean()
    played = rl.Log.record(agent, env, int(rows / length) + 1, seed=0, deterministic=False)
    for steps in np.split(np.arange(len(played)), np.flatnonzero(np.diff(played.episodes)) + 1):
        ends = played.terminated[steps]
        yield EpisodeBuffer(
            observations=np.concatenate([played.observations[steps], played.next_observations[steps[-1:]]]),
            actions=played.actions[steps],
            rewards=played.rewards[steps],
            terminations=ends,
            truncations=(steps == steps[-1]) & ~ends,
        )


@functools.cache
def log_of(env, kind):
    name = f"{env.partition('-')[0].lower()}/{kind}-v0"
    if name not in minari.list_local_datasets():
        stages = ["half-trained", "expert"] if kind == "mixed" else [kind]
        episodes = [x for stage in stages for x in episodes_of(env, stage, ROWS / len(stages))]
        with warnings.catch_warnings(action="ignore"):  # Minari asks for an author and a link.
            minari.create_dataset_from_buffers(name, episodes, env=gym.make(env))
    return rl.Log.from_minari(name)


def logged(env, kind):
    log = log_of(env, kind)
    return lambda _: {"score": log.rewards.sum() / (log.episodes[-1] + 1)}


def ours(agent_type, env, kind):
    """The peer's network sizes, and so the same work in an update."""

    def run(seed):
        agent, times = agent_type(seed=seed, hidden_units=(256, 256)), []
        clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: times.append(time.process_time()))
        agent.fit(log_of(env, kind), UPDATES, epochs=10, callbacks=[clock], verbose=0)
        print(f"{0.9 * UPDATES / (times[-1] - times[0]):.0f} updates a CPU second")
        return {"score": agent.evaluate(env, 20, seed=10_000).mean}

    return run


def with_defaults(agent_type, env):
    def run(seed):
        agent = agent_type(seed=seed)
        agent.fit(log_of(env, "mixed"), verbose=0)
        return {"score": agent.evaluate(env, 100, seed=10_000).mean}

    return Case(f"{env}, mixed", f"default {agent_type.__name__}", run, seeds=3)


def peer(env, kind):
    def run(seed):
        log, path = log_of(env, kind), OUTPUT / "minari" / f"{env}-{kind}.npz"
        lasts = np.append(np.diff(log.episodes) != 0, True)
        arrays = {"observations": np.float32(log.observations), "actions": log.actions, "rewards": log.rewards}
        np.savez(path, **arrays, terminals=log.terminated, timeouts=lasts & ~log.terminated)
        result = run_peer("d3rlpy", PEER, "run_d3rlpy.py", path, env, UPDATES, seed)
        print(f"{result['speed']:.0f} updates a CPU second")
        return result

    return run


CASES = [
    Case(f"{env}, {kind}", label, run, seeds=1 if label == "the log" else 3)
    for env in experts.STEPS
    for kind in ("mixed", "half-trained")
    for label, run in {
        "the log": lambda seed, env=env, kind=kind: logged(env, kind)(seed),
        "BC": ours(rl.BC, env, kind),
        "IQL": ours(rl.IQL, env, kind),
        "d3rlpy": peer(env, kind),
    }.items()
]
CASES += [with_defaults(agent_type, "LunarLander-v3") for agent_type in (rl.BC, rl.IQL)]

if __name__ == "__main__":
    main("minari", CASES)
