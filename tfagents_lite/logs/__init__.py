"""Logged decisions: their readers, columns and labels."""
