"""The memory that DQN's replay takes on Atari, and the cost of sampling as the capacity grows."""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import psutil

os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")

import tfagents_lite as rl


def peak_memory():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def atari_memory(capacity, steps, results):
    """Trains DQN on Breakout in a process of its own. The whole replay is resident from the first step."""
    agent = rl.DQN(seed=0, replay_capacity=capacity, warmup_steps=steps - 200)
    logs = agent.fit("ALE/Breakout-v5", steps, epochs=1, verbose=0).history
    rss = psutil.Process().memory_info().rss
    frames = agent._trainer.replay_arrays()["screen0.counters"][0] / agent.env_steps
    results.put((rss, peak_memory(), frames, logs["loss"][-1]))


def memory(capacities=(30_000, 300_000), steps=5000):
    context, resident = multiprocessing.get_context("fork"), []
    print("| Capacity | Frames stored per step | Resident, GB | Peak, GB | Loss |\n|---|---|---|---|---|")
    for capacity in capacities:
        results = context.SimpleQueue()
        process = context.Process(target=atari_memory, args=(capacity, steps, results))
        process.start()
        process.join()
        assert process.exitcode == 0
        rss, peak, frames, loss = results.get()
        resident.append(rss)
        print(f"| {capacity:,} | {frames:.3f} | {rss / 1e9:.3f} | {peak / 1e9:.3f} | {loss:.3g} |")
    print(f"{(resident[1] - resident[0]) / (capacities[1] - capacities[0]) / 1e3:.2f} GB for each million steps")


def saving(capacity=100_000):
    """The peak memory that `save(replay=True)` adds, for a replay of screens that is marked as full. Linux only."""
    agent = rl.DQN(seed=0, replay_capacity=capacity)
    agent.fit("ALE/Breakout-v5", 64, epochs=1, verbose=0)
    buffer = agent._trainer.experience.buffer
    for counter in (buffer.ring.written, *(pool._written for pool in buffer._pools.values())):
        counter.assign(capacity)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = psutil.Process().memory_info().rss
    with tempfile.TemporaryDirectory() as folder:
        agent.save(path := Path(folder, "agent.keras"), replay=True)
        print(f"A file of {path.stat().st_size / 1e6:,.0f} MB: {(peak_memory() - before) / 1e6:,.0f} MB more memory.")


def round_cost(capacity, prioritized, rounds=20_000):
    """CPU microseconds to add 4 CartPole steps to a full replay, draw 64 3-step transitions and rank them."""
    import tensorflow as tf

    from tfagents_lite.compiling import graph
    from tfagents_lite.core.env_spaces import EnvSpaces
    from tfagents_lite.replay.ring import step_specs

    env, total = rl.envs.CartPole(), tf.Variable(0.0)
    agent = rl.DQN(replay_capacity=capacity, prioritized=prioritized, n_step=3, batch_size=64)
    agent.build_from_config(EnvSpaces(env.observation_space, env.action_space).to_json())
    experience, specs = agent._trainer.experience, step_specs(agent.policy)
    replay = experience.buffer

    def steps(count):
        return tf.nest.map_structure(lambda spec: tf.zeros([count, 4, *spec.shape], spec.dtype), specs)

    def one_round(index):
        replay.add(steps(1))
        batch = experience.sample(None)
        experience.write_back(batch, batch.extras["reward_sum"] + 1)
        total.assign_add(tf.reduce_sum(batch.inputs.observation + batch.successor.observation))

    replay.open(4, 1)
    for _ in range(capacity // 10_000):
        replay.add(steps(2500))
    run = tf.function(lambda count: graph.repeat(count, one_round), jit_compile=True, autograph=False)
    run(tf.constant(1))
    started = time.process_time()
    run(tf.constant(rounds))
    total.numpy()
    return (time.process_time() - started) / rounds * 1e6


def sampling():
    print("| Capacity | Uniform, us | Prioritised, us |\n|---|---|---|")
    for capacity in (10_000, 1_000_000):
        print(f"| {capacity:,} | {round_cost(capacity, False):.0f} | {round_cost(capacity, True):.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "saving", "sampling"])
    {"memory": memory, "saving": saving, "sampling": sampling}[parser.parse_args().what]()
