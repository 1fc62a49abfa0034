"""Every subcommand and its options. The first line of a command's docstring is its help."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tfagents_lite
from tfagents_lite import checks
from tfagents_lite.agents import argument_text
from tfagents_lite.cli import commands, gate, list_roles, log_files, play, plot, train

Parser = argparse.ArgumentParser

_ENV = "a Gymnasium or PettingZoo id, module:EnvId, or module:Class (any class or function that makes an env)"
_RUN = "a run folder, or a .keras file such as RUN/best.keras"
_VERSIONS = "a folder of exported versions, or a run folder"
_CANDIDATE = "an agent such as ppo or 'dqn(n_step=3)'; random; a rule as module:function; or a run folder"
_DEFAULT = "default: %(default)s"


def build_parser() -> Parser:
    parser = Parser(
        prog="tfagents-lite",
        description="Reinforcement learning for TensorFlow and Keras.",
        epilog="Start with: tfagents-lite train ppo CartPole-v1",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {tfagents_lite.__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)

    def subcommand(function: Callable[[argparse.Namespace], int | None]) -> Parser:
        summary = (function.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(function.__name__, help=summary, description=summary)
        subparser.set_defaults(command=function)
        return subparser

    check = subcommand(commands.check)
    add = check.add_argument
    add("env", metavar="ENV", help=_ENV)
    add("--seed", metavar="N", type=_whole(0), default=0, help=_DEFAULT)
    list_roles.add_arguments(check)

    _add_train(subcommand(train.train))

    evaluate = subcommand(commands.evaluate)
    _add_episodes(evaluate, episodes=10, usual_cap=27_000)
    _add_info_metrics(evaluate)
    evaluate.add_argument("--catalogue", metavar="FILE", help="the items of a log in ENV. Default: the run's own file")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object, with every episode")

    compare = subcommand(commands.compare)
    add = compare.add_argument
    add("compared", metavar="CANDIDATE", nargs="+", help=_CANDIDATE)
    add("env", metavar="ENV", help=_ENV)
    add("--steps", metavar="N", type=_whole(), default=100_000, help="of each run. Default: %(default)s")
    add("--seeds", metavar="N", type=_whole(), default=5, help=_DEFAULT)
    add("--episodes", metavar="N", type=_whole(), default=20, help="in each score. Default: %(default)s")
    add("--out", metavar="FILE", type=Path, help="where to draw the learning curves: .png, .svg or .pdf")
    _add_info_metrics(compare)
    _add_constraints(compare)
    list_roles.add_arguments(compare)

    watch = subcommand(play.play)
    _add_episodes(watch, episodes=1, usual_cap=play.ENDLESS_STEPS)
    watch.add_argument("--out", metavar="FILE", type=Path, help="a .gif or .mp4 file. Default: open a window")

    add = subcommand(plot.plot).add_argument
    add("runs", metavar="RUN", nargs="+", type=Path, help="run folders, or CSV files from Keras's CSVLogger")
    add("--out", metavar="FILE", type=Path, help=".png, .svg or .pdf. Default: curve.png, in the run if there is one")
    add("--metric", metavar="NAME", help="a column of log.csv. Default: the return, and the run's info metrics")

    export = subcommand(commands.export)
    add = export.add_argument
    add("run", metavar="RUN", type=Path, help=_RUN)
    add("--out", metavar="PATH", help="the folder of versions, or the file for litert and onnx. Default: in the run")
    add("--format", choices=["saved_model", "litert", "onnx"], default="saved_model", help=_DEFAULT)
    add("--min-probability", metavar="P", type=float, help="a floor for each legal choice in the sample signature")
    add(
        "--fallback", metavar=("COLUMN", "LABEL"), nargs=2, action="append", help="a label for unknown ones. Repeatable"
    )
    _add_compatible(export)
    add("--overwrite", action="store_true", help="keep no copy of a litert or onnx file in the way")
    gate.add_arguments(export)

    add = subcommand(commands.serve).add_argument
    add("directory", metavar="DIR", help=_VERSIONS)
    add("--port", metavar="P", type=int, default=8501, help="the REST port (8501); 0 takes a free one")
    add("--grpc-port", metavar="G", type=int, help="the gRPC port (8500, or a free one if it is in use)")
    add("--name", help="the model's name in requests (the folder's name)")
    add("--host", default="127.0.0.1", help="the address to listen on; there is no authentication")
    add("--versions", metavar="N", type=_whole(), help="how many of the newest to serve (1; 2 of a policy with memory)")

    rollback = subcommand(commands.rollback)
    rollback.add_argument("directory", metavar="DIR", help=_VERSIONS)
    rollback.add_argument("--to", metavar="N", type=_whole(0), help="default: the version before the one that is live")
    _add_compatible(rollback)
    return parser


def _add_train(parser: Parser) -> None:
    add = parser.add_argument
    add("agent", metavar="AGENT", nargs="?", help=", ".join(argument_text.AGENTS).lower())
    add(
        "env",
        metavar="ENV",
        nargs="?",
        help=f"{_ENV}; or a log: a journal, or a table such as a .csv, .xlsx or .parquet file",
    )
    add("--steps", metavar="N", type=_whole(), help="env steps of the whole run. Default: the recipe's, or 100000")
    add("--out", metavar="DIR", type=Path, help="the run folder. Default: a new one, such as runs/ppo-CartPole-v1")
    add("--seed", metavar="N", type=_whole(0), help="default: a random one, which config.json keeps")
    settings = "the agent's arguments, such as gamma=0.98 hidden_units=128,128 memory=lstm 'intrinsic=RND()'"
    add("--set", metavar="NAME=VALUE", nargs="+", action="extend", default=[], help=settings)
    list_roles.add_arguments(parser)
    add("--num-envs", metavar="N", type=_whole(), help="copies of the env")
    add("--epochs", metavar="N", type=_whole(), help="checkpoints and log rows in the whole run. Default: 20")
    add("--save-every", metavar="SECONDS", type=_whole(), help="also save this often. Default: about 60")
    add("--validation-episodes", metavar="N", type=_whole(0), help="greedy episodes each epoch, to choose best.keras")
    add("--keep", choices=["best", "last"], help="the policy to end with, if the run collapses. Default: best")
    add("--processes", metavar="N", type=_whole(1), help="that step the envs, for a slow env. Default: 1")
    add("--workers", metavar="N", type=_whole(0), help="Ray actors that collect the rollouts. Default: 0")
    add("--demonstrations", metavar="RUN", help="for gail: an expert's run or .keras file, which plays 20 episodes")
    add("--start-from", metavar="RULE", help="what to act as at first: module:function, a run, a .keras file or a log")
    add("--config", metavar="FILE", type=Path, help="repeat the run of this config.json; other options override it")
    add("--no-recipe", action="store_true", help="use the agent's defaults where a tuned recipe exists")
    _add_info_metrics(parser)
    _add_constraints(parser)
    _add_compatible(parser)
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="go on from the folder's last checkpoint, if any")
    existing.add_argument("--overwrite", action="store_true", help="replace the run that the folder holds")
    log_files.add_arguments(parser, "when ENV or --start-from is a log file")


def _add_episodes(parser: Parser, episodes: int, usual_cap: int) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", type=Path, help=_RUN)
    add("env", metavar="ENV", nargs="?", help=f"{_ENV}. Default: the run's own")
    add("--episodes", metavar="N", type=_whole(), default=episodes, help=_DEFAULT)
    add("--seed", metavar="N", type=_whole(0), help="chooses the episodes")
    add("--sample", action="store_true", help="explore, as in training. Default: act greedily")
    cap = f"cut an episode here. Default: the env's own time limit, or else {usual_cap}"
    add("--max-steps", metavar="N", type=_whole(), help=cap)


def _add_compatible(parser: Parser) -> None:
    meaning = "refuse a version that would break the last one's clients, which is the default"
    parser.add_argument("--compatible", action=argparse.BooleanOptionalAction, default=True, help=meaning)


def _add_info_metrics(parser: Parser) -> None:
    meaning = "keys of the env's info, by their last value in an episode; or as KEY=sum, KEY=mean or KEY=max"
    parser.add_argument("--info-metrics", metavar="KEY", nargs="+", action=_InfoMetrics, help=meaning)


def _add_constraints(parser: Parser) -> None:
    meaning = "limits on keys of the env's info: lost=4 on an episode's sum, or 'fill_rate=AtLeast(0.98, last)'"
    parser.add_argument("--constraints", metavar="KEY=LIMIT", nargs="+", action="extend", help=meaning)


class _InfoMetrics(argparse.Action):
    def __call__(self, parser: Parser, options: argparse.Namespace, words: Any, flag: str | None = None) -> None:
        options.info_metrics = {key: how or "last" for key, _, how in (word.partition("=") for word in words)}


def _whole(low: int = 1) -> Callable[[str], int]:
    """An argparse type that also reads 1e6 and 100_000."""

    def read(text: str) -> int:
        try:
            return checks.integer(low)("it", float(text))
        except ValueError:
            raise argparse.ArgumentTypeError(f"must be a whole number of at least {low}, not {text!r}") from None

    return read
