"""Train agents on several seeds, and score them beside rules."""

import argparse
from pathlib import Path
from typing import Any

import tfagents_lite as rl
from tfagents_lite import atomic
from tfagents_lite.agents import written
from tfagents_lite.cli.named_envs import ENV_HELP, find_env, find_function
from tfagents_lite.cli.options import add_info_metrics, info_metrics, load_agent, whole
from tfagents_lite.cli.plot import check_picture

_CANDIDATE_HELP = "an agent such as ppo or 'dqn(n_step=3)'; random; a rule as module:function; or a run folder"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("candidates", metavar="CANDIDATE", nargs="+", help=_CANDIDATE_HELP)
    add("env", metavar="ENV", help=ENV_HELP)
    add("--steps", metavar="N", type=whole(), default=100_000, help="of each run. Default: %(default)s")
    add("--seeds", metavar="N", type=whole(), default=5, help="default: %(default)s")
    add("--episodes", metavar="N", type=whole(), default=20, help="in each score. Default: %(default)s")
    add("--out", metavar="FILE", type=Path, help="where to draw the learning curves: .png, .svg or .pdf")
    add_info_metrics(parser)


def run(options: argparse.Namespace) -> None:
    if options.out:
        check_picture(options.out)
        atomic.check_local(options.out)
    env, candidates = find_env(options.env), {word: _candidate(word) for word in options.candidates}
    counts = {"seeds": options.seeds, "episodes": options.episodes}
    print(result := rl.compare(candidates, env, options.steps, info_metrics=info_metrics(options), **counts))
    if options.out:
        result.plot(options.out)


def _candidate(word: str) -> Any:
    if word.lower() == "random":
        return "random"
    name, bracket, rest = word.partition("(")
    if not bracket and ("/" in word or word.endswith(".keras")):
        return load_agent(Path(word))
    if ":" in name:
        return find_function(word)
    return getattr(rl, written.agent_name(name))(**written.keywords(rest) if bracket else {})
