"""PPO agents that other benchmarks imitate or take logs of. Each is trained once, and kept."""

import keras
from harness import OUTPUT

import tfagents_lite as rl

STEPS = {"Hopper-v5": 500_000, "LunarLander-v3": 300_000}
HALF_TRAINED_AT = {"Hopper-v5": 1000, "LunarLander-v3": 0}


def trained(env, stage="expert"):
    """The "expert", or the "half-trained" agent that it was when its training return first reached a mark."""
    paths = {name: OUTPUT / "experts" / f"{env}-{name}.keras" for name in ("expert", "half-trained")}
    if not paths["expert"].exists():
        paths["expert"].parent.mkdir(parents=True, exist_ok=True)
        agent = rl.PPO(seed=1)

        def keep_half_trained(epoch, logs):
            if logs["episode_return"] >= HALF_TRAINED_AT[env] and not paths["half-trained"].exists():
                agent.save(paths["half-trained"])

        keeper = keras.callbacks.LambdaCallback(on_epoch_end=keep_half_trained)
        agent.fit(env, STEPS[env], epochs=50, callbacks=[keeper], verbose=0)
        agent.save(paths["expert"])
    return rl.load(paths[stage])
