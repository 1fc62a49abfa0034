"""Trains PPO on CartPole, scores it, saves it and exports it for TensorFlow Serving."""

import tfagents_lite as rl

agent = rl.PPO(seed=0)
agent.fit("CartPole-v1", steps=100_000)
print(agent.evaluate("CartPole-v1", episodes=20, seed=0))

agent.save("models/cartpole.keras")
print("Exported to", agent.export("models/cartpole"))
