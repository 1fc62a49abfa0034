"""Trains a policy with memory, exports it, serves it, and plays whole episodes through REST and gRPC.

It needs the "serve" extra. To use TensorFlow Serving instead, give the client that server's address.
"""

import tempfile

import gymnasium as gym

import tfagents_lite as rl


def play(env, player, seed):
    """`player` is a client or `agent.actor()`: they have the same interface."""
    observation, _ = env.reset(seed=seed)
    player.reset()
    reward, total, over = 0.0, 0.0, False
    while not over:
        observation, reward, terminated, truncated, _ = env.step(player(observation, reward))
        total, over = total + reward, terminated or truncated
    return total


def main():
    agent = rl.PPO(memory="lstm", seed=0)
    agent.fit("CartPole-v1", steps=50_000)

    with tempfile.TemporaryDirectory() as models, gym.make("CartPole-v1") as env:
        print("Exported", agent.export(models))
        print("In this process:", play(env, agent.actor(), seed=0))
        with rl.serving.Server(models, "cartpole", port=0, grpc_port=0) as server:
            for url in (server.url, server.grpc_url):
                with rl.serving.Client(url, "cartpole") as client:
                    print(f"Through {url}:", play(env, client, seed=0))


if __name__ == "__main__":
    main()
