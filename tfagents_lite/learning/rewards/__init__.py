"""Reward streams: the env's own, and further ones such as RND."""
