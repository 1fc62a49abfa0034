"""The commands as a user types them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import catalog
import imageio.v2 as imageio
import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from cli_envs import Guess
from cli_runs import cli, command, logged, quick, refusal, same_weights  # noqa: F401
from PIL import Image, ImageSequence

import tfagents_lite as rl
from tfagents_lite.cli import plot
from tfagents_lite.cli.play import rendering
from tfagents_lite.cli.run_folder import Config


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "a run"
    assert cli(*command(run, "learning_rate=Linear(1e-2, 1e-3, 48)", agent="PPO")) == 0
    return run


def test_a_run_folder_ends_with_a_curve_and_an_export_of_the_saved_agent(finished):
    assert logged(finished) == [16, 32, 48]
    assert Image.open(finished / "curve.png").format == "PNG"
    observations = np.array([[0.0], [1.0]], np.float32)
    served = tf.saved_model.load(finished / "export" / "1")
    values = served.signatures["serving_default"](observation=observations)["value"]
    np.testing.assert_allclose(values, rl.load(finished / "agent.keras").estimates(observations)["value"], atol=1e-5)


def test_config_json_repeats_a_run_that_was_given_no_seed():
    words = command("first", "learning_rate=Linear(1e-2, 1e-3, 32)", steps=32, epochs=1)
    del words[words.index("--seed") : words.index("--seed") + 2]
    assert cli(*words) == cli("train", "--config", "first/config.json", "--out", "second") == 0
    assert same_weights("first/agent.keras", "second/agent.keras")
    assert cli("train", "--config", "first/config.json", "--out", "third", "--seed", 1) == 0
    assert not same_weights("first/agent.keras", "third/agent.keras")


def test_without_out_each_run_gets_a_new_folder_and_resume_takes_the_last():
    words = command(None, env="cli_envs:Guess-v0", steps=16)
    assert cli(*words) == cli(*words) == cli(*words, "--resume", "--steps", 32) == 0
    assert logged(Path("runs/ppo-cli_envs-Guess-v0")) == [16]
    assert logged(Path("runs/ppo-cli_envs-Guess-v0-2")) == [16, 32]


def test_help_and_plot_do_not_import_tensorflow(finished):
    script = f"""
import contextlib, sys
from tfagents_lite.cli import main
with contextlib.suppress(SystemExit):
    main(["--help"])
assert main(["train", "ppq", "CartPole-v1"]) == 1 and main(["plot", {str(finished)!r}, "--out", "a.svg"]) == 0
assert not {{"tensorflow", "keras"}} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all(name in result.stdout for name in ("train", "evaluate", "play", "plot", "export", "serve", "rollback"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train", "Name an agent and an env"),
        ("train ppq CartPole-v1", "Did you mean 'ppo'"),
        ("train ppo CartPol-v1", "no env 'CartPol-v1'"),
        ("train ppo nowhere:Env", "no module 'nowhere'"),
        ("train ppo envs/maze.py:Maze", "write envs.maze:Maze"),
        ("train ppo cli_envs:Nothing", "no class, function or registered env named 'Nothing'"),
        ("train ppo cli_envs:Sized", "no arguments"),
        ("train ppo CartPole-v1 --set gama=0.9", "Did you mean 'gamma'"),
        ("train ppo CartPole-v1 --set gamma=2", "gamma must be"),
        ("train ppo CartPole-v1 --set gamma", "NAME=VALUE"),
        ("train ppo CartPole-v1 --set gamma=", "gamma cannot be"),
        ("train ppo CartPole-v1 --set num_envs=4", "use --num-envs"),
        ("train ppo CartPole-v1 --set intrinsic=RDN()", "names RDN"),
        ("train ppo CartPole-v1 --set learning_rate=Linear(1)", "learning_rate cannot be Linear(1)"),
        ("train dqn Pendulum-v1", "SAC"),
        ("train gail CartPole-v1", "needs --demonstrations"),
        ("train --config missing.json", "missing.json"),
        ("evaluate nowhere", "no saved agent at nowhere"),
        ("export nowhere", "no saved agent at nowhere"),
        ("rollback nowhere", "not a folder"),
        ("rollback .", "no earlier version"),
        ("plot nowhere", "no training log"),
    ],
)
def test_bad_input_gets_one_sentence_and_leaves_no_run(words, message, capsys):
    assert message in refusal(capsys, *words.split())
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize("steps", ["0", "1.5", "many", "nan"])
def test_steps_must_be_a_whole_number(steps, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli("train", "ppo", "CartPole-v1", "--steps", steps)
    assert "whole number" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [ValueError, FileNotFoundError])
def test_the_users_own_exception_keeps_its_traceback_and_the_command_can_be_tried_again(kind):
    def fail(steps):
        raise kind("my own bug")

    Guess.on_step = fail
    with pytest.raises(kind, match="my own bug") as caught:
        cli(*command("run"))
    assert caught.traceback[-1].name == "fail"
    assert not Path("run").exists()


def test_a_module_in_the_current_folder_is_found_and_its_own_bad_import_is_not_hidden(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("my_maze.py").write_text("import a_package_that_is_missing\n")
    with pytest.raises(ModuleNotFoundError, match="a_package_that_is_missing"):
        cli(*command("run", env="my_maze:Maze"))


def test_evaluate_prints_only_json_even_if_the_env_prints(finished, capsys):
    assert cli("evaluate", finished / "agent.keras", "cli_envs:Chatty", "--json", "--episodes", 3, "--seed", 5) == 0
    result = json.loads(capsys.readouterr().out)
    expected = rl.load(finished / "agent.keras").evaluate(Guess, 3, seed=5)
    assert (result["returns"], result["mean"], result["lengths"]) == (expected.returns.tolist(), expected.mean, [4] * 3)


def test_evaluate_uses_the_runs_env_and_reports_a_cut(finished, capsys):
    assert cli("evaluate", finished, "--max-steps", 2) == 0
    printed = capsys.readouterr()
    assert "PPO on cli_envs:Guess after 48 steps" in printed.out
    assert printed.err.startswith("warning: ") and len(printed.err.splitlines()) == 1


def test_evaluate_refuses_another_kind_of_env_a_cut_off_file_and_a_file_with_no_env(finished, capsys):
    assert "space" in refusal(capsys, "evaluate", finished, "CartPole-v1")
    Path("cut.keras").write_bytes((finished / "agent.keras").read_bytes()[:999])
    assert "add ENV" in refusal(capsys, "evaluate", "cut.keras")
    assert "cut off" in refusal(capsys, "evaluate", "cut.keras", "cli_envs:Guess")


def test_an_agent_with_a_class_that_cannot_be_found_names_it(capsys):
    class Doubler(keras.Layer):
        def call(self, inputs):
            return 2 * inputs

    catalog.fitted("PPO", Guess, steps=1, encoder=Doubler()).save("mine.keras")
    assert "needs Doubler" in refusal(capsys, "export", "mine.keras")
    assert rl.load("mine.keras", custom_objects={"Doubler": Doubler}).env_steps == 32


def test_export_writes_the_format_asked_for_and_keeps_the_file_in_its_way(finished, capsys):
    file, first, second = (finished / f"policy{number}.onnx" for number in ("", ".1", ".2"))
    file.write_text("earlier")
    assert cli("export", finished, "--format", "onnx") == 0
    printed = capsys.readouterr()
    assert printed.out.splitlines()[-1] == str(file) and "kept as policy.1.onnx" in printed.err
    assert first.read_text() == "earlier" and onnx.load(file).graph.node
    file.write_text("later")
    assert cli("export", finished, "--format", "onnx", "--overwrite") == 0
    assert onnx.load(file).graph.node and not second.exists()
    assert "would destroy" in refusal(capsys, "export", finished, "--format", "onnx", "--out", finished / "best.keras")
    assert "only the greedy policy" in refusal(capsys, "export", finished, "--format", "onnx", "--min-probability", 0.1)


PLUGIN = """
import gymnasium as gym
from cli_envs import Guess

class Told(Guess):
    observation_space = gym.spaces.Dict(bit=Guess.observation_space, mission=gym.spaces.Text(9))

    def _show(self):
        return {"bit": super()._show(), "mission": "guess"}

    def render(self):
        return super().render() / 255

def register_envs():
    gym.register("Plugin/Told-v0", Told)
"""


@pytest.mark.filterwarnings("default:The agent does not see")
def test_an_id_that_only_an_entry_point_registers_trains_and_plays_without_its_text(monkeypatch, capsys):
    """As MinAtar registers and draws, and as MiniGrid observes."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("plugin.py").write_text(PLUGIN)
    Path("plugin-1.dist-info").mkdir()
    Path("plugin-1.dist-info/entry_points.txt").write_text("[gymnasium.envs]\nPlugin = plugin:register_envs\n")
    assert cli(*command("run", env="plugin:Plugin/Told-v0", steps=16)) == 0
    assert "does not see observation['mission']" in capsys.readouterr().err
    assert rl.load("run/agent.keras").predict({"bit": [1.0]}) in (0, 1)
    assert cli("play", "run", "--out", "a.gif") == 0
    shades = [frame.convert("L").getpixel((0, 0)) for frame in ImageSequence.Iterator(Image.open("a.gif"))]
    assert shades == [0, 50, 100, 150, 200]


def test_gail_takes_an_experts_run_as_its_demonstrations(finished):
    assert cli(*command("run", "--demonstrations", finished, agent="gail", steps=16)) == 0
    assert cli("train", "--out", "run", "--resume", "--steps", 32) == 0
    assert isinstance(agent := rl.load("run/agent.keras"), rl.GAIL) and agent.env_steps == 32


def test_workers_reach_fit(monkeypatch):
    fit, seen = rl.PPO.fit, []
    monkeypatch.setattr(rl.PPO, "fit", lambda *given, workers, **more: seen.append(workers) or fit(*given, **more))
    assert cli(*command("run", "--workers", 2, steps=16)) == 0
    assert seen == [2]


@pytest.mark.parametrize("env", ["cli_envs:Guess", "cli_envs:Guess-v0"])
def test_play_writes_every_frame_to_a_gif(finished, env):
    assert cli("play", finished, env, "--out", "new/a.gif", "--episodes", 2) == 0
    frames = [
        (x.convert("L").getpixel((0, 0)), x.info["duration"]) for x in ImageSequence.Iterator(Image.open("new/a.gif"))
    ]
    assert frames == [(50 * step, 100) for step in range(5)] * 2


def test_play_writes_a_video(finished):
    assert cli("play", finished, "--out", "a video.mp4") == 0
    with imageio.get_reader("a video.mp4") as video:
        np.testing.assert_allclose([frame.mean() for frame in video], [0, 50, 100, 150, 200], atol=4)


def test_play_draws_in_a_window(finished, monkeypatch):
    import pygame

    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    shades = []
    monkeypatch.setattr(pygame.display, "flip", lambda: shades.append(pygame.display.get_surface().get_at((0, 0)).r))
    assert cli("play", finished) == 0
    assert shades == [0, 50, 100, 150, 200]


def test_play_refuses_what_it_cannot_show_and_leaves_no_file(finished, capsys):
    assert "rgb_array" in refusal(capsys, "play", finished, "cli_envs:Blind", "--out", "a.gif")
    assert ".gif or .mp4" in refusal(capsys, "play", finished, "--out", "a.txt")
    assert not list(Path().iterdir())


def centre(row):
    """Of the paddle, which is wider than the ball that may be in the same row."""
    return np.median(np.flatnonzero(row > 60)) / len(row)


def test_the_colour_copy_of_an_atari_game_stays_in_step():
    frames = []
    env = rendering("ALE/Breakout-v5", "Breakout", lambda frame, rate: frames.append(frame))
    env.reset(seed=0)
    paddles = []
    for action in np.random.default_rng(0).integers(2, 4, 60):
        seen = env.step(np.array([action]))[0][0, -1]
        paddles.append([centre(seen[76, 6:78]), centre(frames[-1][190, 11:149, 0])])
    env.close()
    assert frames[0].shape == (210, 160, 3) and np.ptp(paddles, axis=0).min() > 0.1
    np.testing.assert_allclose(*np.transpose(paddles), atol=0.05)


def fake_run(name, rows, seed=0, **arguments):
    Path(name).mkdir()
    Path(name, "config.json").write_text(Config("ppo", "$Maze$", seed, arguments=arguments).to_json())
    Path(name, "log.csv").write_text("env_steps,episode_return\n" + "".join(f"{x},{y}\n" for x, y in rows))
    return Path(name)


def test_plot_puts_seeds_in_one_band_and_other_settings_apart(monkeypatch):
    from matplotlib.figure import Figure

    runs = [fake_run("a", [(5, "nan"), (10, 0), (30, 2)]), fake_run("b", [(10, 4), (20, 5), (30, 8), (40, 9)], seed=1)]
    runs.append(fake_run("c", [(10, 1), (20, 1)], gamma=0.9))
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: figures.append(self) or save(self, *a, **k))
    assert cli("plot", *runs) == 0
    (axes,) = figures[0].axes
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    assert labels == ["PPO on $Maze$: mean and range of 2 runs", "PPO on $Maze$, gamma=0.9"]
    assert axes.lines[0].get_xydata().tolist() == [[10, 2], [20, 3], [30, 5]]
    (band,) = axes.collections
    assert set(map(tuple, band.get_paths()[0].vertices)) == {(10, 0), (20, 1), (30, 2), (10, 4), (20, 5), (30, 8)}
    assert Path("curve.png").exists()


def test_plot_takes_a_run_with_no_episode_and_names_a_misspelt_column(finished, capsys):
    plot.draw([fake_run("endless", [(10, "nan")])], Path("empty.png"))
    assert Path("empty.png").exists()
    shutil.copy(finished / "log.csv", "mine.csv")
    assert "Did you mean 'entropy'" in refusal(capsys, "plot", "mine.csv", "--metric", "entropi")
