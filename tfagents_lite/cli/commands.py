"""The short subcommands. `train`, `play` and `plot` have files of their own, and all options are in `parser.py`."""

import argparse
import dataclasses
import filecmp
import gc
import json
import logging
import signal
import sys
import tempfile
import time
import warnings
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import tfagents_lite as rl
from tfagents_lite.agents import argument_text
from tfagents_lite.cli import gate, list_roles, log_files, plot
from tfagents_lite.cli.named_envs import find_env, find_function
from tfagents_lite.cli.run_folder import RunFolder, load_agent
from tfagents_lite.serving.versions import single_file
from tfagents_lite.system import atomic
from tfagents_lite.system.startup import import_tensorflow


def check(options: argparse.Namespace) -> int:
    """Play an env at random, and report what would hurt learning."""
    print(report := rl.check_env(find_env(options.env), seed=options.seed, **list_roles.given(options)))
    return int(bool(report.problems))


def evaluate(options: argparse.Namespace) -> None:
    """Score a saved agent on whole episodes, or estimate its score from a log."""
    folder = RunFolder.around(options.run)
    name = options.env or folder.env_name()
    if log_files.is_log(name):
        roles = (folder.read_config().log if folder.config.exists() else None) or {}
        if log_files.is_journal(name):
            roles = {} if options.env else roles
        elif "state" not in roles:
            raise ValueError(f"{options.run} is not a run on a log, so the columns of {name} are unknown: name an env.")
        if options.catalogue:
            roles = roles | {"catalogue": options.catalogue}
        estimate = log_files.estimate(load_agent(options.run), log_files.read(name, roles))
        print(json.dumps(dataclasses.asdict(estimate)) if options.json else estimate)
        return
    if options.catalogue:
        raise ValueError(f"--catalogue describes a log, and {name} is an env.")
    info_metrics = options.info_metrics or (None if options.env else folder.read_config().info_metrics)
    how = {"seed": options.seed, "deterministic": not options.sample, "max_steps": options.max_steps}
    with redirect_stdout(sys.stderr):  # An env that prints must not spoil the JSON.
        env, agent = find_env(name), load_agent(options.run)
        result = agent.evaluate(env, options.episodes, info_metrics=info_metrics, **how)
    if options.json:
        about = {"agent": agent.name, "env": name, "env_steps": agent.env_steps, "episodes": options.episodes}
        episodes = {"returns": result.returns.tolist(), "lengths": result.lengths.tolist(), "capped": result.capped}
        episodes |= {"info": {name: x.tolist() for name, x in result.info.items()}} if result.info else {}
        episodes |= {"limits": {name: str(x) for name, x in result.limits.items()}} if result.limits else {}
        print(json.dumps(about | {"mean": result.mean, "std": result.std} | episodes))
    else:
        print(
            f"{agent.name} on {name} after {agent.env_steps:,} steps: return {result.mean:.2f} +/- {result.std:.2f} "
            f"over {options.episodes} episode{'s' if options.episodes > 1 else ''}" + result.info_text(4)
        )


def compare(options: argparse.Namespace) -> None:
    """Train agents on several seeds, and score them beside rules."""
    if options.out:
        plot.check_picture(options.out)
        atomic.check_local(options.out)
    env, roles = find_env(options.env), list_roles.given(options)
    roles |= argument_text.build(argument_text.constraints(options.constraints))
    candidates = {word: _candidate(word, roles) for word in options.compared}
    how = {"seeds": options.seeds, "episodes": options.episodes, "picks_from": options.candidates}
    print(result := rl.compare(candidates, env, options.steps, info_metrics=options.info_metrics, **how))
    if options.out:
        result.plot(options.out)


def _candidate(word: str, roles: dict[str, Any]) -> Any:
    """A new agent gets the `roles`, unless its own arguments name others."""
    if word.lower() == "random":
        return "random"
    name, bracket, rest = word.partition("(")
    if not bracket and ("/" in word or word.endswith(".keras")):
        return load_agent(Path(word))
    if ":" in name:
        return find_function(word)
    return getattr(rl, argument_text.agent_name(name))(**roles | (argument_text.keywords(rest) if bracket else {}))


def export(options: argparse.Namespace) -> int:
    """Write a saved agent's policy for deployment."""
    folder = RunFolder.around(options.run)
    out = options.out or (folder.export if options.format == "saved_model" else folder.path)
    atomic.check_local(out)
    how = {"format": options.format, "compatible": options.compatible, "min_probability": options.min_probability}
    file = None if options.format == "saved_model" else single_file(Path(out), options.format)
    if options.if_better_on is None:
        gate.check_unused(options)
    agent = load_agent(options.run)
    if options.fallback:
        agent.set_fallbacks(agent.fallbacks | dict(options.fallback))
    if options.if_better_on is not None and not gate.passes(agent, Path(out), options):
        return gate.REFUSED
    if file is None or options.overwrite or not file.is_file():
        print(agent.export(out, **how))
        return 0
    with tempfile.TemporaryDirectory() as place:
        new = Path(agent.export(place, **how))
        if not filecmp.cmp(new, file, shallow=False):
            kept = atomic.keep_aside(file)
            atomic.copy(new, file)
            warnings.warn(f"The earlier {file} is kept as {kept.name}. --overwrite keeps no copy.", stacklevel=1)
    print(file)
    return 0


def serve(options: argparse.Namespace) -> None:
    """Serve an exported policy over TensorFlow Serving's REST and gRPC protocols."""
    import_tensorflow()
    log = logging.getLogger("tfagents_lite.serving")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    gc.freeze()  # Otherwise each full collection walks all of TensorFlow's modules while requests wait.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Like Ctrl-C, it lets the requests under way finish.
    how = {"host": options.host, "port": options.port, "grpc_port": options.grpc_port, "versions": options.versions}
    with rl.serving.Server(options.directory, options.name, **how) as server, suppress(KeyboardInterrupt):
        print(f"REST: {server.url}/v1/models/{server.name}\ngRPC: {server.grpc_url}", flush=True)
        while True:
            time.sleep(3600)


def rollback(options: argparse.Namespace) -> None:
    """Publish an earlier exported version again, under the next number."""
    print(rl.serving.rollback(options.directory, options.to, compatible=options.compatible))
