"""Models that are learnt from a log, for estimates and as simulators."""
