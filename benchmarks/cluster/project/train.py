"""A user's script: `train.py fit WORKERS ROUNDS` or `train.py compare`. Each line that it prints is JSON."""

import json
import sys
import time

import plant

import tfagents_lite as rl


def say(**figures):
    print(json.dumps(figures), flush=True)


def fit(workers, rounds):
    agent = rl.PPO(seed=0, rollout_size=1024, batch_size=256)
    from keras.callbacks import LambdaCallback

    def report(_, logs):
        updates, clocks = int(agent.optimizer.iterations), {"time": time.time(), "cpu": time.process_time()}
        say(steps=agent.env_steps, updates=updates, score=logs["episode_return"], hosts=plant.PLAYED_ON, **clocks)

    callbacks = [LambdaCallback(on_epoch_end=report)]
    agent.fit(plant.Plant, rounds * 1024, epochs=rounds // 2, workers=workers, callbacks=callbacks, verbose=0)


def compare():
    result = rl.compare({"PPO": rl.PPO()}, plant.Plant, 2048, seeds=4, episodes=2, verbose=False)
    say(returns=result.returns["PPO"].tolist(), hosts=plant.PLAYED_ON)


{"fit": fit, "compare": compare}[sys.argv[1]](*map(int, sys.argv[2:]))
