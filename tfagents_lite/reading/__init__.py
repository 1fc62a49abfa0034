"""What an env gives, read into checked NumPy arrays of our own.

Nothing here imports TensorFlow, because it also runs in the processes of an `AsyncVectorEnv`.
"""
