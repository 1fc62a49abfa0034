"""Hindsight beside its ablation, with default arguments. Scores are success rates over 100 new episodes."""

from goal_envs import BitFlipping, point_maze
from harness import Case, main
from peers import run_peer

import tfagents_lite as rl

MAZE_STEPS, REACH_STEPS = 50_000, 10_000
REACH = "gymnasium_robotics:FetchReach-v4"  # Gymnasium-Robotics 1.4.2 cannot make it with MuJoCo 4.2: install 3.3.


def ours(kind, env, steps, hindsight):
    def run(seed):
        agent = kind(seed=seed, hindsight=hindsight)
        logs = agent.fit(env, steps, verbose=0).history
        print(
            f"{logs['steps_per_second'][-1]:,.0f} steps a second; in training",
            [round(x, 2) for x in logs["success_rate"]],
        )
        return {"score": agent.evaluate(env, 100, seed=10_000).success_rate}

    return run


def peer(seed):
    return run_peer("sb3-her", ["stable-baselines3", "gymnasium-robotics"], "run_sb3_her.py", MAZE_STEPS, seed)


CASES = [
    Case("15 bits", "DQN with hindsight", ours(rl.DQN, BitFlipping, 200_000, "future"), 0.95, seeds=3),
    Case("15 bits", "DQN without", ours(rl.DQN, BitFlipping, 200_000, None), seeds=3),
    Case("PointMaze_UMaze-v3", "SAC with hindsight", ours(rl.SAC, point_maze, MAZE_STEPS, "future"), 0.8, seeds=3),
    Case("PointMaze_UMaze-v3", "SAC without", ours(rl.SAC, point_maze, MAZE_STEPS, None), seeds=3),
    Case("PointMaze_UMaze-v3", "Stable-Baselines3's SAC with HER", peer, seeds=3),
    Case("FetchReach-v4", "SAC with hindsight", ours(rl.SAC, REACH, REACH_STEPS, "future"), 0.8, seeds=3),
    Case("FetchReach-v4", "SAC without", ours(rl.SAC, REACH, REACH_STEPS, None), seeds=3),
]

if __name__ == "__main__":
    main("goals", CASES)
