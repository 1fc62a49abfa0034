"""Train an agent into a run folder, and export it."""

import argparse
import dataclasses
import math
import secrets
import shlex
import statistics
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import tfagents_lite as rl
from tfagents_lite import atomic, stopping
from tfagents_lite.agents import recipes, written
from tfagents_lite.cli import log_files, plot, resuming
from tfagents_lite.cli.config import Config
from tfagents_lite.cli.interruption import Interruption
from tfagents_lite.cli.named_envs import ENV_HELP, find_env
from tfagents_lite.cli.options import add_compatible, add_info_metrics, info_metrics, load_agent, whole
from tfagents_lite.cli.run_folder import RunFolder

_OPTIONS = (
    "agent",
    "env",
    "seed",
    "steps",
    "num_envs",
    "epochs",
    "validation_episodes",
    "workers",
    "processes",
    "keep",
    "demonstrations",
)
_FIXED_FOR_A_RUN = ("agent", "env", "seed", "validation_episodes", "demonstrations", "log")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("agent", metavar="AGENT", nargs="?", help=", ".join(written.AGENTS).lower())
    add("env", metavar="ENV", nargs="?", help=f"{ENV_HELP}; or a log, such as a .csv, .xlsx or .parquet file")
    add("--steps", metavar="N", type=whole(), help="env steps of the whole run. Default: the recipe's, or 100000")
    add("--out", metavar="DIR", type=Path, help="the run folder. Default: a new one, such as runs/ppo-CartPole-v1")
    add("--seed", metavar="N", type=whole(0), help="default: a random one, which config.json keeps")
    add(
        "--set",
        metavar="NAME=VALUE",
        nargs="+",
        action="extend",
        default=[],
        help="the agent's arguments, such as gamma=0.98 hidden_units=128,128 memory=lstm 'intrinsic=RND()'",
    )
    add("--num-envs", metavar="N", type=whole(), help="copies of the env")
    add("--epochs", metavar="N", type=whole(), help="checkpoints and log rows in the whole run. Default: 20")
    add("--save-every", metavar="SECONDS", type=whole(), help="also save this often. Default: about 60")
    add("--validation-episodes", metavar="N", type=whole(0), help="greedy episodes each epoch, to choose best.keras")
    add("--keep", choices=["best", "last"], help="the policy to end with, if the run collapses. Default: best")
    add("--processes", metavar="N", type=whole(1), help="that step the envs, for a slow env. Default: 1")
    add("--workers", metavar="N", type=whole(0), help="Ray actors that collect the rollouts. Default: 0")
    add("--demonstrations", metavar="RUN", help="for gail: an expert's run or .keras file, which plays 20 episodes")
    add("--config", metavar="FILE", type=Path, help="repeat the run of this config.json; other options override it")
    add("--no-recipe", action="store_true", help="use the agent's defaults where a tuned recipe exists")
    add_info_metrics(parser)
    add_compatible(parser)
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="go on from the folder's last checkpoint, if any")
    existing.add_argument("--overwrite", action="store_true", help="replace the run that the folder holds")
    log_files.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    given = _given(options)
    base = Config.read(options.config) if options.config else None
    if options.out:
        atomic.check_local(options.out)
        folder = RunFolder(options.out)
    else:
        named = _changed(base, given) if base else Config(*_agent_and_env(given), seed=0)
        folder = RunFolder.by_default(
            named.agent, Path(named.env).stem if log_files.is_log(named.env) else named.env, options.resume
        )
    with folder.locked():
        if folder.holds_a_run() and not (options.resume or options.overwrite):
            raise ValueError(
                f"{folder.path} already holds a run: add --resume or --overwrite, or choose another --out."
            )
        if options.resume and folder.holds_a_run():
            resuming.check_resumable(folder)
            config = _resumed(folder, given)
        else:
            config = _changed(base, given) if base else _new(given, not options.no_recipe)
        return _train(folder, config, options)


def _given(options: argparse.Namespace) -> dict[str, Any]:
    """What the command itself says, as fields of `Config`."""
    given = {name: getattr(options, name) for name in _OPTIONS if getattr(options, name) is not None}
    if options.agent:
        given["agent"] = written.agent_name(options.agent)
    if wanted := info_metrics(options):
        given["info_metrics"] = wanted
    if roles := log_files.given(options):
        given["log"] = roles
    arguments = {}
    for item in options.set:
        name, equals, text = item.partition("=")
        name = name.strip().replace("-", "_")
        if not equals or not name:
            raise ValueError(f"--set takes NAME=VALUE, not {item!r}.")
        if name in _OPTIONS[2:]:
            raise ValueError(f"{name} has its own option: use --{name.replace('_', '-')} in place of --set.")
        value = written.plain(name, text)
        arguments[name] = [value] if name == "hidden_units" and isinstance(value, int) else value
    return given | {"arguments": arguments}


def _agent_and_env(given: dict[str, Any]) -> tuple[str, str]:
    if "env" not in given:
        raise ValueError("Name an agent and an env, as in: tfagents-lite train ppo CartPole-v1")
    return given["agent"], given["env"]


def _changed(config: Config, given: dict[str, Any]) -> Config:
    arguments = dict(config.arguments)
    if "optimizer" in given["arguments"]:  # It has its own rate, which an inherited one would replace.
        arguments.pop("learning_rate", None)
    changes: dict[str, Any] = {"arguments": arguments | given["arguments"], "version": rl.__version__}
    return dataclasses.replace(config, **given | changes)


def _new(given: dict[str, Any], use_recipe: bool) -> Config:
    config = Config(*_agent_and_env(given), seed=secrets.randbits(31))
    if "log" in given or log_files.is_log(config.env):
        updates = log_files.usual_updates(log_files.read(config.env, given.get("log")))
        return _changed(dataclasses.replace(config, steps=updates), given)
    recipe = recipes.find(config.agent, config.env, given.get("steps")) if use_recipe else None
    if recipe is None:
        return _changed(config, given)
    tuned = dataclasses.replace(config, steps=recipe.steps, num_envs=recipe.num_envs, arguments=recipe.arguments)
    config = _changed(tuned, given)
    kept = [f"{name}={value}" for name, value in config.arguments.items() if name not in given["arguments"]]
    score = "not measured as given"
    if recipe.scores and (config.arguments, config.num_envs) == (tuned.arguments, tuned.num_envs):
        score = f"measured return {statistics.mean(recipe.scores):.0f}"
    print(f"Using the recipe for {config.agent} on {config.env} ({score}): {', '.join(kept) or 'default arguments'}")
    return config


def _resumed(folder: RunFolder, given: dict[str, Any]) -> Config:
    """The checkpoint holds the agent's arguments, so a command that asks for others cannot be met."""
    config = folder.read_config()
    pairs = [(name, getattr(config, name), given[name]) for name in _FIXED_FOR_A_RUN if name in given]
    pairs += [(name, config.arguments.get(name, "its default"), value) for name, value in given["arguments"].items()]
    for name, old, new in pairs:
        if old != new:
            raise ValueError(f"The run in {folder.path} has {name} = {old}, which --resume cannot change to {new}.")
    return _changed(config, given | {"arguments": {}})


def _train(folder: RunFolder, config: Config, options: argparse.Namespace) -> int:
    env = log_files.read(config.env, config.log) if config.log else find_env(config.env)
    if options.resume and folder.agent.exists():
        agent = resuming.last_good_agent(folder)
        print(f"Resuming {folder.path} at step {agent.env_steps:,} of {config.steps:,}")
    else:
        agent = _new_agent(config, env)
        starting = "No checkpoint to resume, so starting" if options.resume else "Starting"
        print(f"{starting} {folder.path} with seed {config.seed}")
    if agent.env_steps >= config.steps:
        folder.begin(dataclasses.replace(config, steps=folder.read_config().steps), agent)
        print("The run has all its steps: a higher --steps trains it further.")
    elif exit_code := _fit(agent, env, config, folder, options):
        return exit_code
    _finish(agent, folder, options.compatible)
    if not config.log:
        print(f"To score it: tfagents-lite evaluate {shlex.quote(str(folder.path))}")
    elif env.rewards is not None and not agent.policy.state_size:
        print(log_files.estimate(agent, env))
    return 0


def _finish(agent: Any, folder: RunFolder, compatible: bool) -> None:
    if folder.read_rows():
        plot.draw([folder.path], folder.curve)
    command = f"tfagents-lite export {shlex.quote(str(folder.path))}"
    if folder.released_since_checkpoint():  # A restarted job must not undo a rollback.
        print(f"{folder.export} has had a release since the run ended. To publish this agent as the next: {command}")
        return
    try:
        print(f"Exported {agent.export(folder.export, compatible=compatible)}")
    except ValueError as error:
        raise ValueError(f"{error} The trained agent is saved in {folder.agent}; to try again: {command}") from None


def _new_agent(config: Config, env: Any) -> Any:
    arguments = written.build(config.arguments) | {"seed": config.seed}
    if (config.agent == "GAIL") != bool(config.demonstrations) or log_files.is_log(str(config.demonstrations)):
        raise ValueError(
            "gail, and no other agent, needs --demonstrations with an expert's run or .keras file; "
            "to learn from a log, name it in the place of the env: train bc FILE --state ... --action ..."
        )
    if config.log and config.validation_episodes:
        raise ValueError("--validation-episodes needs an env, and this run learns from a log.")
    if config.demonstrations:
        expert = load_agent(Path(config.demonstrations))
        arguments["demonstrations"] = rl.Log.record(expert, env, episodes=20, seed=config.seed)
    return getattr(rl, config.agent)(**arguments)


def _fit(agent: Any, env: Any, config: Config, folder: RunFolder, options: argparse.Namespace) -> int:
    """Returns the exit code of a signal that stopped it, or 0."""
    from tfagents_lite.cli.checkpoints import Checkpoints

    def begin() -> None:
        interruption.take_signals()
        if options.overwrite:
            folder.clear()
        folder.begin(config, agent)

    def farewell() -> str:
        if not folder.agent.exists() or (options.overwrite and not checkpoints.began):
            return "Stopped before the first update, so there is no checkpoint."
        command = f"tfagents-lite train --resume --out {shlex.quote(str(folder.path))}"
        return f"Stopped. To go on from the last checkpoint: {command}"

    steps, checkpoints = config.steps - agent.env_steps, Checkpoints(folder, begin, options.save_every)
    with Interruption(checkpoints.save_at_a_stop, farewell) as interruption:
        try:
            agent.fit(
                env,
                steps,
                num_envs=config.num_envs,
                epochs=math.ceil(config.epochs * steps / config.steps),
                validation_env=env if config.validation_episodes else None,
                validation_episodes=config.validation_episodes or 1,
                callbacks=[checkpoints],
                workers=config.workers,
                processes=config.processes,
                keep=config.keep,
                info_metrics=config.info_metrics,
            )
        except (stopping.Stopped, Exception):
            # A signal to the process group also ends the envs' own processes, which looks like their failure.
            if not (interruption.exit_code and stopping.between_updates):
                _after_a_failure(folder, checkpoints)
                raise
            checkpoints.save_at_a_stop()
    if interruption.exit_code:
        with suppress(OSError):  # The terminal may be gone.
            print(farewell(), file=sys.stderr)
    return interruption.exit_code


def _after_a_failure(folder: RunFolder, checkpoints: Any) -> None:
    if folder.agent.exists():
        with suppress(OSError):  # The first error is the one to show.
            checkpoints.save_at_a_stop()
    elif checkpoints.began:  # So that the same command can be tried again.
        folder.clear()
