"""Batched rollouts, and their extrinsic and intrinsic returns."""
