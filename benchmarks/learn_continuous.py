"""SAC and TDL with default arguments on Pendulum, and PPO and SAC on MuJoCo's inverted pendulum."""

from harness import Case, main, train_and_score

import tfagents_lite as rl

PENDULUM, MUJOCO = "Pendulum-v1", "InvertedPendulum-v5"


def case(env, name, steps, passes_at, seeds=5, **arguments):
    def make_agent(seed):
        return getattr(rl, name)(seed=seed, **arguments)

    label = ", ".join([name, *(f"{key}={value!r}" for key, value in arguments.items()), f"{steps // 1000}k steps"])
    return Case(env, label, train_and_score(make_agent, env, steps, 100 if env == PENDULUM else 20), passes_at, seeds)


CASES = [
    case(PENDULUM, "SAC", 20_000, -200),
    case(PENDULUM, "TDL", 500_000, -300),
    case(PENDULUM, "TDL", 500_000, -300, targets="es"),
    case(MUJOCO, "PPO", 100_000, 950, seeds=1),
    case(MUJOCO, "SAC", 30_000, 950, seeds=1),
]

if __name__ == "__main__":
    main("continuous", CASES)
