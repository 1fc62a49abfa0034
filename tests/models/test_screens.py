"""The compact CNN: what it does to a screen, which agents get it, and that saved agents keep their own network."""

import functools
import json
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from catalog import fitted
from gymnasium.spaces import Box, Dict, Discrete
from probes import AnySpaces

import tfagents_lite as rl
from tfagents_lite.models.encoders import DefaultEncoder, Trunk, newest_frame
from tfagents_lite.models.screens import Background
from tfagents_lite.system import private

SCREEN = Box(0, 255, (36, 36, 1), np.uint8)


def plain_shrink(images, factor):
    """Of `[N, height, width, channels]`."""
    count, height, width, channels = images.shape
    small = np.zeros((count, height // factor, width // factor, channels))
    for row, column in np.ndindex(small.shape[1:3]):
        square = images[:, row * factor : (row + 1) * factor, column * factor : (column + 1) * factor]
        small[:, row, column] = square.mean(axis=(1, 2))
    return small


def seen_by_cnn(trunk, screens):
    return trunk.encoder.arrange(trunk.preprocessor.convert(screens))[0][0].numpy()


@pytest.mark.parametrize(
    ("shape", "factor", "channels_last"),
    [
        ((180, 241, 3), 3, lambda x: x),
        ((4, 84, 84), 1, lambda x: x.transpose(0, 2, 3, 1)),
        ((2, 121, 130, 3), 2, lambda x: x.transpose(0, 2, 3, 1, 4).reshape(-1, 121, 130, 6)),
        ((119, 200), 1, lambda x: x[..., None]),
    ],
)
def test_a_screen_is_shrunk_and_its_mean_taken_off(shape, factor, channels_last):
    space, screens = Box(0, 255, shape, np.uint8), np.random.default_rng(0).integers(256, size=(6, *shape), dtype="u1")
    small = plain_shrink(channels_last(screens) / 255, factor)
    plain = Trunk(space, DefaultEncoder(space, cnn="compact", normalize=False), normalize=False)
    np.testing.assert_allclose(seen_by_cnn(plain, screens), small, atol=1e-6)

    trunk = Trunk(space, DefaultEncoder(space, cnn="compact"), normalize=True)
    for part in (screens[:2], screens[2:]):
        trunk.update_statistics(tf.constant(part))
    expected = (small - small.mean(axis=0)) / np.sqrt(small.var(axis=0).mean() + 0.02**2)
    np.testing.assert_allclose(seen_by_cnn(trunk, screens), expected.clip(-10, 10), atol=1e-4)
    trunk.trainable = False
    trunk.update_statistics(tf.constant(screens * 0))
    np.testing.assert_allclose(seen_by_cnn(trunk, screens), expected.clip(-10, 10), atol=1e-4)


def test_bonuses_and_tasks_see_the_newest_frame_at_that_size():
    stacks = np.random.default_rng(0).integers(256, size=(2, 4, 120, 120), dtype="u1")
    frames = newest_frame(Box(0, 255, (4, 120, 120), np.uint8), stacks, "compact")
    np.testing.assert_allclose(frames, plain_shrink(stacks[:, -1, :, :, None] / 255, 2), atol=1e-6)


class FaintDot(gym.Env):
    """A still, busy picture with a faint dot on its left or right. Naming the side pays."""

    observation_space, action_space = SCREEN, Discrete(2)
    picture = np.random.default_rng(0).integers(230, size=SCREEN.shape, dtype="u1")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, screen = self.np_random.integers(2), self.picture.copy()
        screen[16:18, 8 + 16 * self.side : 10 + 16 * self.side] += 16
        return screen, {}

    def step(self, action):
        return self.picture, float(action == self.side), True, False, {}


@pytest.mark.filterwarnings("ignore:The training return")
@pytest.mark.parametrize("normalize", [True, False])
def test_a_faint_dot_is_noticed_soon_but_only_with_the_background_off(normalize):
    agent = rl.PPO(seed=0, rollout_size=256, batch_size=64, normalize_observations=normalize)
    score = agent.fit(FaintDot, 2560, epochs=1, verbose=0).history["episode_return"][-1]
    assert score > 0.9 if normalize else score < 0.7


def test_a_log_shows_the_background():
    agent = rl.BC(seed=0, cnn="compact", batch_size=8, run_eagerly=True)
    agent.fit(rl.Log.record(lambda _: 0, FaintDot(), 16, seed=0), 1, verbose=0)
    (background,) = (x for x in private.layers_in(agent.policy.trunk) if isinstance(x, Background))
    np.testing.assert_allclose(background.mean.numpy()[:8], FaintDot.picture[:8] / 255, atol=1e-4)


def test_other_numbers_than_pixels_are_never_averaged():
    make = functools.partial(AnySpaces, Dict(view=SCREEN, ids=Box(0, 9, (36, 36), np.uint8)), Discrete(2))
    assert fitted("PPO", make, steps=8, rollout_steps=4).settings.cnn == "nature"
    with pytest.raises(ValueError, match='cnn="compact" averages pixels'):
        fitted("PPO", make, cnn="compact")


def test_a_file_from_before_the_choice_keeps_the_nature_cnn(tmp_path):
    make = functools.partial(AnySpaces, SCREEN, Discrete(4))
    agent = fitted("RANDAL", make, steps=8, rollout_steps=4, cnn="nature", auxiliary=[rl.PixelControl()])
    agent.save(tmp_path / "new.keras")
    with zipfile.ZipFile(tmp_path / "new.keras") as new, zipfile.ZipFile(tmp_path / "old.keras", "w") as old:
        config = json.loads(new.read("config.json"))
        del config["config"]["cnn"]
        for name in new.namelist():
            old.writestr(name, json.dumps(config) if name == "config.json" else new.read(name))
    loaded, screen = rl.load(tmp_path / "old.keras"), FaintDot.picture
    assert loaded.settings.cnn == "nature"
    np.testing.assert_array_equal(loaded.estimates(screen)["value"], agent.estimates(screen)["value"])
