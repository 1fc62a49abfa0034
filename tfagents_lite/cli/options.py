"""What several commands take: counts, a saved agent and an env."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tfagents_lite as rl
from tfagents_lite import checks
from tfagents_lite.cli.named_envs import ENV_HELP
from tfagents_lite.cli.run_folder import RunFolder
from tfagents_lite.startup import import_tensorflow


def whole(low: int = 1) -> Callable[[str], int]:
    """An argparse type that also reads 1e6 and 100_000."""

    def read(text: str) -> int:
        try:
            number = float(text)
            return checks.integer(low)("it", number)
        except ValueError:
            raise argparse.ArgumentTypeError(f"must be a whole number of at least {low}, not {text!r}") from None

    return read


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder, or a .keras file such as RUN/best.keras")


def add_compatible(parser: argparse.ArgumentParser) -> None:
    meaning = "refuse a version that would break the last one's clients, which is the default"
    parser.add_argument("--compatible", action=argparse.BooleanOptionalAction, default=True, help=meaning)


def add_info_metrics(parser: argparse.ArgumentParser) -> None:
    meaning = "keys of the env's info, by their last value in an episode; or as KEY=sum, KEY=mean or KEY=max"
    parser.add_argument("--info-metrics", metavar="KEY", nargs="+", help=meaning)


def info_metrics(options: argparse.Namespace) -> dict[str, str] | None:
    words = getattr(options, "info_metrics", None)
    return {key: how or "last" for key, _, how in (word.partition("=") for word in words)} if words else None


def add_episodes(parser: argparse.ArgumentParser, episodes: int, usual_cap: int) -> None:
    add_run(parser)
    parser.add_argument("env", metavar="ENV", nargs="?", help=f"{ENV_HELP}. Default: the run's own")
    parser.add_argument("--episodes", metavar="N", type=whole(), default=episodes, help="default: %(default)s")
    parser.add_argument("--seed", metavar="N", type=whole(0), help="chooses the episodes")
    parser.add_argument("--sample", action="store_true", help="explore, as in training. Default: act greedily")
    cap_help = f"cut an episode here. Default: the env's own time limit, or else {usual_cap}"
    parser.add_argument("--max-steps", metavar="N", type=whole(), help=cap_help)


def play_episodes(agent: Any, env: Any, options: argparse.Namespace, **more: Any) -> Any:
    given = {"seed": options.seed, "deterministic": not options.sample, "max_steps": options.max_steps}
    return agent.evaluate(env, options.episodes, **given, **more)


def agent_file(run: Path) -> Path:
    path = RunFolder(run).agent if run.is_dir() else run
    if not path.is_file():
        raise ValueError(f"There is no saved agent at {path}.")
    return path


def env_name(options: argparse.Namespace) -> str:
    folder = RunFolder(agent_file(options.run).parent)
    if not options.env and not folder.config.exists():
        raise ValueError(f"{options.run} has no config.json beside it to name its env: add ENV to the command.")
    return options.env or folder.read_config().env


def load_agent(run: Path) -> Any:
    path = agent_file(run)
    import_tensorflow()
    return rl.load(path)
