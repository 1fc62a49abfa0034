"""A policy outside a rollout: on arrays, as a player, and scored."""
