"""Play an env at random, and report what would hurt learning."""

import argparse

import tfagents_lite as rl
from tfagents_lite.cli.named_envs import ENV_HELP, find_env
from tfagents_lite.cli.options import whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help=ENV_HELP)
    parser.add_argument("--seed", metavar="N", type=whole(0), default=0, help="default: %(default)s")


def run(options: argparse.Namespace) -> int:
    print(report := rl.check_env(find_env(options.env), seed=options.seed))
    return int(bool(report.problems))
