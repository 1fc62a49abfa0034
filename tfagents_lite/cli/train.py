"""The `train` command: from options to a config, from that to an agent, and at the end to an export."""

import argparse
import dataclasses
import secrets
import shlex
import statistics
from pathlib import Path
from typing import Any

import tfagents_lite as rl
from tfagents_lite.agents import argument_text, recipes
from tfagents_lite.cli import list_roles, log_files, plot
from tfagents_lite.cli.named_envs import find_env, find_function
from tfagents_lite.cli.run_folder import Config, RunFolder, load_agent
from tfagents_lite.system import atomic

_FIELDS = {field.name for field in dataclasses.fields(Config)}
_LAYER_SIZES = ("hidden_units", "actor_units", "item_units", "discriminator_units")
_FIXED_FOR_A_RUN = ("agent", "env", "seed", "validation_episodes", "demonstrations", "log", "start_from", "start_log")


def train(options: argparse.Namespace) -> int:
    """Train an agent into a run folder, and export it."""
    given = _given_fields(options)
    base = Config.read(options.config) if options.config else None
    if options.out:
        atomic.check_local(options.out)
        folder = RunFolder(options.out)
    else:
        named = _overridden(base, given) if base else Config(*_agent_and_env(given), seed=0)
        env = Path(named.env).stem if log_files.is_log(named.env) else named.env
        folder = RunFolder.by_default(named.agent, env, options.resume)
    with folder.locked():
        if folder.holds_a_run() and not (options.resume or options.overwrite):
            raise ValueError(
                f"{folder.path} already holds a run: add --resume or --overwrite, or choose another --out."
            )
        if options.resume and folder.holds_a_run():
            folder.check_resumable()
            config = _resumed_config(folder, given)
        else:
            config = _overridden(base, given) if base else _new_config(given, not options.no_recipe)
        return _train_in(folder, config, options)


def _given_fields(options: argparse.Namespace) -> dict[str, Any]:
    """What the command itself says, as fields of `Config`."""
    given = {name: value for name, value in vars(options).items() if name in _FIELDS and value is not None}
    if options.agent:
        given["agent"] = argument_text.agent_name(options.agent)
    if roles := log_files.given(options):
        given["start_log" if log_files.is_log(options.start_from or "") else "log"] = roles
    arguments = {}
    for item in options.set:
        name, equals, text = item.partition("=")
        name = name.strip().replace("-", "_")
        if not equals or not name:
            raise ValueError(f"--set takes NAME=VALUE, not {item!r}.")
        if name in _FIELDS - {"agent", "env"} and name in options:
            raise ValueError(f"{name} has its own option: use --{name.replace('_', '-')} in place of --set.")
        value = argument_text.plain(name, text)
        arguments[name] = [value] if name in _LAYER_SIZES and isinstance(value, int) else value
    of_options = list_roles.given(options) | argument_text.constraints(options.constraints)
    for name in arguments.keys() & of_options:
        raise ValueError(f"{name} is given twice: by --{name} and by --set.")
    return given | {"arguments": arguments | of_options}


def _agent_and_env(given: dict[str, Any]) -> tuple[str, str]:
    if "env" not in given:
        raise ValueError("Name an agent and an env, as in: tfagents-lite train ppo CartPole-v1")
    return given["agent"], given["env"]


def _overridden(config: Config, given: dict[str, Any]) -> Config:
    arguments = dict(config.arguments)
    if "optimizer" in given["arguments"]:  # It has its own rate, which an inherited one would replace.
        arguments.pop("learning_rate", None)
    changes: dict[str, Any] = {"arguments": arguments | given["arguments"], "version": rl.__version__}
    return dataclasses.replace(config, **given | changes)


def _new_config(given: dict[str, Any], use_recipe: bool) -> Config:
    config = Config(*_agent_and_env(given), seed=secrets.randbits(31))
    if "log" in given or log_files.is_log(config.env):
        log = log_files.read(config.env, given.get("log"))
        updates = log_files.usual_updates(log, given["arguments"].get("candidates"))
        return _overridden(dataclasses.replace(config, steps=updates, log={}), given)
    recipe = recipes.find(config.agent, config.env, given.get("steps")) if use_recipe else None
    if recipe is None:
        return _overridden(config, given)
    tuned = dataclasses.replace(config, steps=recipe.steps, num_envs=recipe.num_envs, arguments=recipe.arguments)
    config = _overridden(tuned, given)
    kept = [f"{name}={value}" for name, value in config.arguments.items() if name not in given["arguments"]]
    score = "not measured as given"
    if recipe.scores and (config.arguments, config.num_envs) == (tuned.arguments, tuned.num_envs):
        score = f"measured return {statistics.mean(recipe.scores):.0f}"
    print(f"Using the recipe for {config.agent} on {config.env} ({score}): {', '.join(kept) or 'default arguments'}")
    return config


def _resumed_config(folder: RunFolder, given: dict[str, Any]) -> Config:
    """The checkpoint holds the agent's arguments, so a command that asks for others cannot be met."""
    config = folder.read_config()
    pairs = [(name, getattr(config, name), given[name]) for name in _FIXED_FOR_A_RUN if name in given]
    pairs += [(name, config.arguments.get(name, "its default"), value) for name, value in given["arguments"].items()]
    for name, old, new in pairs:
        if old != new:
            raise ValueError(f"The run in {folder.path} has {name} = {old}, which --resume cannot change to {new}.")
    return _overridden(config, given | {"arguments": {}})


def _train_in(folder: RunFolder, config: Config, options: argparse.Namespace) -> int:
    env = log_files.read(config.env, config.log) if config.log is not None else find_env(config.env)
    if options.resume and folder.agent.exists():
        agent = folder.last_good_agent()
        print(f"Resuming {folder.path} at step {agent.env_steps:,} of {config.steps:,}")
    else:
        agent = _new_agent(config, env)
        starting = "No checkpoint to resume, so starting" if options.resume else "Starting"
        print(f"{starting} {folder.path} with seed {config.seed}")
    if agent.env_steps >= config.steps:
        folder.begin(dataclasses.replace(config, steps=folder.read_config().steps), agent)
        print("The run has all its steps: a higher --steps trains it further.")
    else:
        from tfagents_lite.cli.checkpoints import Checkpoints

        checkpoints = Checkpoints(folder, config, options.overwrite, options.save_every)
        if exit_code := checkpoints.run(agent, env, _start_from(config, is_resumed=agent.built)):
            return exit_code
    _finish(agent, folder, options.compatible)
    if config.log is None:
        print(f"To score it: tfagents-lite evaluate {shlex.quote(str(folder.path))}")
    elif env.rewards is not None and not agent.policy.state_size:
        try:
            print(log_files.estimate(agent, env))
        except ValueError as error:  # The run itself has succeeded.
            print(f"There is no estimate of its return. {error}")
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


def _start_from(config: Config, is_resumed: bool) -> Any:
    """A resumed agent has its copy already. Only a function is asked again, as a file may have changed since."""
    if (name := config.start_from) is None:
        return None
    if log_files.is_log(name):
        return None if is_resumed else log_files.read(name, config.start_log)
    if ":" in name and not Path(name).exists():
        return find_function(name)
    return None if is_resumed else load_agent(Path(name))


def _new_agent(config: Config, env: Any) -> Any:
    arguments = argument_text.build(config.arguments) | {"seed": config.seed}
    if (config.agent == "GAIL") != bool(config.demonstrations) or log_files.is_log(str(config.demonstrations)):
        raise ValueError(
            "gail, and no other agent, needs --demonstrations with an expert's run or .keras file; "
            "to learn from a log, name it in the place of the env: train bc FILE --state ... --action ..."
        )
    if config.log is not None and config.validation_episodes:
        raise ValueError("--validation-episodes needs an env, and this run learns from a log.")
    if config.demonstrations:
        expert = load_agent(Path(config.demonstrations))
        arguments["demonstrations"] = rl.Log.record(expert, env, episodes=20, seed=config.seed)
    return getattr(rl, config.agent)(**arguments)
