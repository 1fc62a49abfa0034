"""One file for each algorithm: its settings, defaults and loss."""
