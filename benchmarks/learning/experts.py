"""PPO agents that other benchmarks imitate or take logs of. Each is trained once, and kept."""

import itertools

import keras
from harness import OUTPUT

import tfagents_lite as rl

STEPS = {"Hopper-v5": 1_000_000, "LunarLander-v3": 600_000}
HALF_TRAINED_AT = {"Hopper-v5": 1000, "LunarLander-v3": -50}


def trained(env, stage="expert"):
    """The "expert", or the "half-trained" agent that it was when its training return first reached a mark."""
    paths = {name: OUTPUT / "experts" / f"{env}-{name}.keras" for name in ("expert", "half-trained")}
    paths["expert"].parent.mkdir(parents=True, exist_ok=True)
    for seed in itertools.count(2):
        if paths["expert"].exists():
            return rl.load(paths[stage])
        _train(rl.PPO(seed=seed), env, paths)


def _train(agent, env, paths):
    """It gives up on a run that is far from the mark after a fifth: on Hopper, some stay with one leap."""

    def watch(epoch, logs):
        if not paths["half-trained"].exists():
            if logs["episode_return"] >= HALF_TRAINED_AT[env]:
                agent.save(paths["half-trained"])
            agent.stop_training = epoch >= 10 and logs["episode_return"] < HALF_TRAINED_AT[env] - 400

    agent.fit(env, STEPS[env], epochs=50, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=watch)], verbose=2)
    if paths["half-trained"].exists():
        agent.save(paths["expert"])
