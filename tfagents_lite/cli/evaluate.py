"""Score a saved agent on whole episodes, or estimate its score from a log."""

import argparse
import dataclasses
import json
import sys
from contextlib import redirect_stdout

from tfagents_lite.cli import log_files
from tfagents_lite.cli.named_envs import find_env
from tfagents_lite.cli.options import (
    add_episodes,
    add_info_metrics,
    agent_file,
    env_name,
    info_metrics,
    load_agent,
    play_episodes,
)
from tfagents_lite.cli.run_folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_episodes(parser, episodes=10, usual_cap=27_000)
    add_info_metrics(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every episode")


def run(options: argparse.Namespace) -> None:
    name = env_name(options)
    if log_files.is_log(name):
        _estimate(name, options)
        return
    folder = RunFolder(agent_file(options.run).parent)
    wanted = info_metrics(options) or (None if options.env else folder.read_config().info_metrics)
    with redirect_stdout(sys.stderr):  # An env that prints must not spoil the JSON.
        env = find_env(name)
        agent = load_agent(options.run)
        result = play_episodes(agent, env, options, info_metrics=wanted)
    if options.json:
        about = {"agent": agent.name, "env": name, "env_steps": agent.env_steps, "episodes": options.episodes}
        episodes = {"returns": result.returns.tolist(), "lengths": result.lengths.tolist(), "capped": result.capped}
        episodes |= {"info": {name: x.tolist() for name, x in result.info.items()}} if result.info else {}
        print(json.dumps(about | {"mean": result.mean, "std": result.std} | episodes))
    else:
        print(
            f"{agent.name} on {name} after {agent.env_steps:,} steps: return {result.mean:.2f} +/- {result.std:.2f} "
            f"over {options.episodes} episode{'s' * (options.episodes > 1)}"
            + "".join(f", {name} {mean:.4g}" for name, mean in result.info_means().items())
        )


def _estimate(name: str, options: argparse.Namespace) -> None:
    folder = RunFolder(agent_file(options.run).parent)
    if not (roles := folder.config.exists() and folder.read_config().log):
        raise ValueError(f"{options.run} is not a run on a log, so the columns of {name} are unknown: name an env.")
    estimate = log_files.estimate(load_agent(options.run), log_files.read(name, roles))
    print(json.dumps(dataclasses.asdict(estimate)) if options.json else estimate)
