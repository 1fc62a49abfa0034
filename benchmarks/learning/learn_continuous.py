"""SAC and TDL with default arguments on Pendulum, and PPO and SAC on MuJoCo's inverted pendulum."""

from harness import Case, main, train_and_score

import tfagents_lite as rl

PENDULUM, MUJOCO = "Pendulum-v1", "InvertedPendulum-v5"


def sac_in_bfloat16(seed):
    import keras

    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        return train_and_score(rl.SAC, PENDULUM, 20_000, 100)(seed)
    finally:
        keras.config.set_dtype_policy("float32")


CASES = [
    Case(PENDULUM, "SAC, 20k steps", train_and_score(rl.SAC, PENDULUM, 20_000, 100), -200),
    Case(PENDULUM, "SAC in bfloat16, 20k steps", sac_in_bfloat16, -200, seeds=3),
    Case(PENDULUM, "TDL, 500k steps", train_and_score(rl.TDL, PENDULUM, 500_000, 100), -300, seeds=10),
    Case(MUJOCO, "PPO, 100k steps", train_and_score(rl.PPO, MUJOCO, 100_000), 950, seeds=1),
    Case(MUJOCO, "SAC, 30k steps", train_and_score(rl.SAC, MUJOCO, 30_000), 950, seeds=1),
]

if __name__ == "__main__":
    main("continuous", CASES)
