"""Watch a saved agent in a window, or record it as a GIF or a video."""

import argparse
import os
from contextlib import closing
from pathlib import Path

from tfagents_lite.cli import screens
from tfagents_lite.cli.named_envs import find_env
from tfagents_lite.cli.options import add_episodes, env_name, load_agent, play_episodes

_ENDLESS_STEPS = 2_000
"""How much is shown of an episode whose env has no time limit."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_episodes(parser, episodes=1, usual_cap=_ENDLESS_STEPS)
    parser.add_argument("--out", metavar="FILE", type=Path, help="a .gif or .mp4 file. Default: open a window")


def run(options: argparse.Namespace) -> None:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if options.out:  # Or pygame looks for a display, and complains where there is none.
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    name = env_name(options)
    with screens.open_screen(options.out, title=name) as show:
        env = find_env(name)
        agent = load_agent(options.run)
        from tfagents_lite.cli.filming import filmed
        from tfagents_lite.envs.steppers import time_limit

        with closing(filmed(env, name, show)) as shown:
            options.max_steps = options.max_steps or time_limit(shown) or _ENDLESS_STEPS
            result = play_episodes(agent, shown, options)
    for number, (score, length) in enumerate(zip(result.returns, result.lengths, strict=True), start=1):
        print(f"Episode {number}: return {score:.2f} in {length:,} steps")
    if options.out:
        print(options.out)
