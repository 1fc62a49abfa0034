"""Starting a private Ray, on loopback."""

import os
import re
from pathlib import Path

import psutil
import pytest

from tfagents_lite.sources import ray_cluster

ray = pytest.importorskip("ray")


@pytest.fixture
def failures(monkeypatch):
    """Errors for the next starts, each raised when Ray's first processes are running. None may be left."""
    errors, start_raylet = [], ray._private.node.Node.start_raylet

    def start_or_fail(node, *arguments, **options):
        if errors:
            assert set(psutil.Process().children()) - before
            raise errors.pop(0)
        return start_raylet(node, *arguments, **options)

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(ray._private.node.Node, "start_raylet", start_or_fail)
    before = set(psutil.Process().children(recursive=True))
    yield errors
    _, alive = psutil.wait_procs(set(psutil.Process().children(recursive=True)) - before, timeout=20)
    assert not errors and not ray.is_initialized()
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_a_failed_start_is_tried_again_and_its_workers_see_no_gpu(failures, monkeypatch):
    failures.append(Exception("The current node timed out during startup."))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with ray_cluster.connected(1):
        look = ray.remote(runtime_env={"env_vars": ray_cluster.WORKER_VARIABLES})(
            lambda: os.environ["CUDA_VISIBLE_DEVICES"]
        )
        assert ray.get(look.remote()) == ""
        with pytest.warns(UserWarning, match="workers=2 needs as many CPUs"), ray_cluster.connected(2):
            pass


def test_a_second_failure_is_one_sentence_with_the_folder_of_the_logs(failures):
    failures += [Exception("The current node timed out during startup. This could happen because...")] * 2
    with pytest.raises(RuntimeError) as raised, ray_cluster.connected(1):
        pass
    sentence = r"Ray failed to start twice \(The current node timed out during startup\): its logs are in (.+)\."
    assert list(Path(re.fullmatch(sentence, str(raised.value))[1]).glob("gcs_server*"))
