"""The `tfagents-lite` command."""
