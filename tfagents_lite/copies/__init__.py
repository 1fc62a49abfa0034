"""Copies of an env, in another process or left from an earlier `fit`, and what shows that they are the same env.

Nothing here imports TensorFlow, because it also runs in the processes that only step envs.
"""
