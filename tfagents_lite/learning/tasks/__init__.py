"""Auxiliary tasks: losses on the features that actor and critic share."""
