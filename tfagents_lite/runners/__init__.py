"""Rollouts, targets, updates and evaluation."""
