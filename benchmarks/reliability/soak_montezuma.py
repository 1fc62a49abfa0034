"""RANDAL with an LSTM on Montezuma's Revenge: checks that a long run is sound. It is far too short to score."""

import argparse
import math
import time

import keras
import psutil

import tfagents_lite as rl

SHOWN = ["loss", "predictor_loss", "pixel_control_loss", "reward_prediction_loss", "value_replay_loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--update-epochs", type=int, default=4)
    options = parser.parse_args()
    rows = []

    def record(epoch, logs):
        memory = psutil.Process().memory_info().rss / 1e6
        rows.append(logs | {"memory": memory, "cpu_seconds": time.process_time()})
        losses = ", ".join(f"{name} {logs[name]:.3g}" for name in SHOWN)
        print(f"{logs['env_steps']:,.0f} steps, {memory:,.0f} MB, {losses}", flush=True)

    agent = rl.RANDAL(seed=0, memory="lstm", previous_action_reward=True, update_epochs=options.update_epochs)
    callback = keras.callbacks.LambdaCallback(on_epoch_end=record)
    agent.fit("ALE/MontezumaRevenge-v5", options.steps, epochs=10, callbacks=[callback], verbose=0)
    first, last = rows[0], rows[-1]
    speed = (last["env_steps"] - first["env_steps"]) / (last["cpu_seconds"] - first["cpu_seconds"])
    print(f"After the first epoch: {speed:,.0f} steps per CPU second")
    print("All losses finite:", all(math.isfinite(row[name]) for row in rows for name in row if "loss" in name))


if __name__ == "__main__":
    main()
