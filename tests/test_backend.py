"""The backend and the device are never a surprise. No test here has a GPU: TensorFlow's answers are stood in for."""

import os
import subprocess
import sys
import warnings

import keras
import pytest
import tensorflow as tf
from scripted import Scripted, quick_agent, quick_fit

import tfagents_lite as rl
from tfagents_lite.system import backend


def test_another_backend_is_refused_when_an_agent_is_made(monkeypatch):
    monkeypatch.setattr(keras.config, "backend", lambda: "torch")
    with pytest.raises(ImportError, match="set to 'torch': set KERAS_BACKEND=tensorflow"):
        rl.PPO()


def test_another_backend_is_refused_whether_or_not_it_is_installed():
    command, variables = [sys.executable, "-c", "import tfagents_lite as rl; rl.PPO()"], {"KERAS_BACKEND": "torch"}
    printed = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True).stderr
    assert "set KERAS_BACKEND=tensorflow" in printed.splitlines()[-1]


def test_the_start_up_line_names_the_device(monkeypatch, capsys):
    with tf.device("/CPU:0"):
        quick_agent().fit(Scripted(), 4, verbose=2)
    assert "using the CPU" in capsys.readouterr().out.splitlines()[0]
    card = tf.config.PhysicalDevice("/physical_device:GPU:1", "GPU")
    for listing in ("get_visible_devices", "list_logical_devices"):
        monkeypatch.setattr(tf.config, listing, lambda kind: [card])
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda _: {"device_name": "Tesla T4"})
    assert backend._described("/job:localhost/replica:0/task:0/device:GPU:0") == "GPU:1 (Tesla T4)"


def test_a_gpu_that_tensorflow_cannot_use_is_a_warning_unless_it_was_hidden(monkeypatch):
    monkeypatch.setattr(backend, "_has_nvidia_driver", lambda: True)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind=None: [])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.warns(UserWarning, match="could not load CUDA"):
        quick_fit(Scripted())
    for hidden in ("", "-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        with warnings.catch_warnings(record=True, action="always") as caught:
            backend.warn_of_unused_gpu()
        assert not caught


@pytest.mark.skipif(os.name != "posix", reason="it sets a resource limit")
def test_training_compiles_under_a_quota_and_leaves_no_cache(tmp_path):
    script = """
import resource, tfagents_lite as rl
import matplotlib.font_manager  # Some versions of Keras import it, and it writes a cache of its own.
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
agent = rl.DQN(hidden_units=(), warmup_steps=8, replay_capacity=64)
agent.fit("CartPole-v1", 64, verbose=0)
assert int(agent.optimizer.iterations)
"""
    variables = os.environ | {"TF_XLA_FLAGS": "", "XDG_CACHE_HOME": str(tmp_path)}
    result = subprocess.run([sys.executable, "-B", "-c", script], env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert not list(tmp_path.rglob("*.pb"))
