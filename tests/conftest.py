import gc
import os
import tempfile

from hypothesis import settings

import tfagents_lite  # noqa: F401  It quiets TensorFlow, so it comes before any test imports that.

# The tests run side by side, and their networks are too small to gain from threads.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
# The run's processes share their compiled programs. XLA reads the flag when TensorFlow runs its first op.
_programs = tempfile.TemporaryDirectory()
os.environ.setdefault(
    "TF_XLA_FLAGS", f'--tf_xla_persistent_cache_directory="{_programs.name}" --tf_xla_persistent_cache_device_types=CPU'
)

# Tracing and eager steps make many objects, and at Python's own threshold a fifth of the time goes on searching them.
gc.set_threshold(50_000, 20, 100)
FIRST = ("test_agents_learn", "test_check_agent", "test_features_learn", "test_workers", "test_every_agent")
FIRST += ("test_docs", "test_cli_survival", "test_gail")
"""The slowest files, so that no core is left waiting for one of them at the end."""

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--compiled", action="store_true", help="compile the agents that test_every_agent.py runs eagerly")
    parser.addoption("--exhaustive", action="store_true", help="also run the slow sweeps and longer trainings")


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: runs only with --exhaustive")


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: item.path.stem not in FIRST)
    if not config.getoption("--exhaustive"):
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
