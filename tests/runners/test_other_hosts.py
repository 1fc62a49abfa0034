"""What a cluster needs beyond one machine. `benchmarks/cluster/` has the real hosts."""

import importlib
import pickle
import subprocess
import sys
import time

import pytest

import tfagents_lite as rl
from tfagents_lite.copies.user_modules import UserModules
from tfagents_lite.sources import ray_cluster, worker_pool

FILES = {"works/__init__.py": "", "works/parts/valve.py": "from ..sizes import SIZE", "works/sizes.py": "SIZE = 3"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A folder of the user's modules, which this process has imported."""
    write(folder := tmp_path / "home", FILES | {"works/passwords.py": f"WORD = '{'abc' * 3}'"})
    monkeypatch.syspath_prepend(folder)
    importlib.import_module("works.parts.valve")
    yield folder
    for name in [name for name in sys.modules if name.partition(".")[0] == "works"]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("files", "source"),
    [({}, "home"), (FILES, "host"), (FILES | {"works/sizes.py": "SIZE = 2"}, "home")],
    ids=["no copy", "the same copy", "an old copy"],
)
def test_a_host_runs_the_scripts_own_code(home, tmp_path, files, source):
    packed = pickle.dumps(UserModules())
    assert b"abc" * 3 not in packed  # That module was never imported.
    home.rename(tmp_path / "gone")
    write(tmp_path / "host", files | {"other.txt": ""})
    script = "import pickle, sys; pickle.load(sys.stdin.buffer).install(); import works.parts.valve as valve, works"
    command = [sys.executable, "-c", f"{script}; print(valve.SIZE, works.sizes.__file__)"]
    answer = subprocess.run(command, input=packed, cwd=tmp_path / "host", stdout=subprocess.PIPE, check=True).stdout
    assert answer.decode().split() == ["3", str(tmp_path / source / "works" / "sizes.py")]


def test_a_host_with_another_release_is_refused(monkeypatch):
    modules = UserModules()
    monkeypatch.setattr(rl, "__version__", "0.1.0")
    with pytest.raises(RuntimeError, match=r"has tfagents_lite 0\.1\.0"):
        modules.install()


def test_compare_trains_on_the_users_ray_with_modules_that_are_not_there(home, tmp_path, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    lines = ["import sys", "import gymnasium as gym", "from works.sizes import SIZE", "ON_RAY = []", "def make():"]
    lines += ["    ON_RAY.append(sys.argv[0].endswith('default_worker.py'))"]
    write(home, {"works/plant.py": "\n".join([*lines, "    return gym.make('CartPole-v1', max_episode_steps=SIZE)"])})
    importlib.invalidate_caches()
    plant, start = importlib.import_module("works.plant"), UserModules.__init__

    def read_and_hide(modules):
        start(modules)
        home.rename(tmp_path / "gone")

    monkeypatch.setattr(UserModules, "__init__", read_and_hide)
    with ray_cluster.connected(1):
        result = rl.compare({"A2C": rl.A2C(run_eagerly=True)}, plant.make, 8, seeds=1, episodes=1, verbose=False)
    assert result.returns["A2C"] == [3] and any(plant.ON_RAY)


def test_a_worker_whose_cpu_has_left_the_cluster_shares_another(monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(worker_pool, "_LOOK_EVERY", 0.2)

    class Echo:
        def collect(self, weights, env_steps):
            time.sleep(0.5)
            return env_steps

    with ray_cluster.connected(1) as ray:
        pool = worker_pool.WorkerPool(ray, Echo, tuple, 1, original=None)
        pool.order([], 1)
        assert pool.collect() == ([1], False)
        # Another job takes the only CPU as soon as the worker has died.
        other = ray.remote(num_cpus=1)(Echo).remote()
        ray.kill(pool._actors[0])
        ray.get(other.collect.remote([], 0))
        monkeypatch.setattr(ray_cluster, "count_cpus", lambda _: 0)
        pool.order([], 2)
        with pytest.warns(UserWarning, match="died and is being replaced"), pytest.warns(match="so it shares one"):
            assert pool.collect() == ([2], True)
