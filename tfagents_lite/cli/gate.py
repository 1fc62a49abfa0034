"""`export --if-better-on`: a release only if a log shows that the new policy earns more than the one in service."""

import argparse
import sys
from pathlib import Path
from typing import Any

from tfagents_lite.cli import log_files
from tfagents_lite.cli.run_folder import RunFolder, load_agent
from tfagents_lite.serving import versions

REFUSED = 3
"""The exit code. A job that retrains every night can tell it from an error."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    gate = f"publish only if this table or journal shows the policy to be reliably better. If not, exit with {REFUSED}"
    parser.add_argument("--if-better-on", metavar="LOG", help=gate)
    old = "a run, a .keras file, an export, random or logged. Default: the newest version in --out, or else logged"
    parser.add_argument("--against", metavar="OLD", help=old)
    log_files.add_arguments(parser, "for --if-better-on. The columns default to those that the agent learnt from")


def check_unused(options: argparse.Namespace) -> None:
    """A gate that is half asked for must not let everything through."""
    for name in ["against"] if options.against is not None else log_files.given(options):
        raise ValueError(f"--{name.replace('_', '-')} is for a gate: name its log with --if-better-on.")


def passes(agent: Any, out: Path, options: argparse.Namespace) -> bool:
    """Prints the estimate, and for a refusal the reason."""
    has_versions = options.format == "saved_model"
    if not has_versions and options.against is None:
        raise ValueError(f"{options.format} has no versions to compare with: name the old policy with --against.")
    if has_versions:
        versions.check_writable(out)
    last, (old, name) = versions.last_number(out), _old_policy(out, options.against)
    roles = log_files.given(options)
    if not log_files.is_journal(options.if_better_on):
        roles = _table_roles(agent, RunFolder.around(options.run), options.if_better_on, roles)
    log = log_files.read(options.if_better_on, roles)
    if log.propensities is None:
        print("warning: The log has no propensities, so they are estimated. See --propensity.", file=sys.stderr)
    print(f"Against {name}, on {options.if_better_on}:")
    print(gain := log_files.estimate(agent, log, old))
    if gain.is_better:
        if versions.last_number(out) != last:
            raise ValueError(f"Nothing was published, since {out} got a new version meanwhile: run the command again.")
        return True
    if not gain.reliable:
        reason = "this log cannot tell which policy is better"
    elif not gain.differing:
        reason = "the two policies act alike in every row"
    elif gain.high < 0:
        reason = "the new policy is worse"
    else:
        reason = "the gain may be 0 or less. More rows would narrow its interval"
    print(f"Nothing was published: {reason}.", file=sys.stderr)
    return False


def _old_policy(out: Path, against: str | None) -> tuple[Any, str]:
    """As `estimate_value` takes it, and its name. Before a first release, what is in service is what made the log."""
    if against is None and out.is_dir() and (found := versions.versions_in(out)):
        return found[max(found)], str(found[max(found)])
    if against in (None, "logged"):
        return "logged", "the policy that made the log"
    path = Path(str(against))
    if against == "random":
        return against, "random choice"
    is_export = path.is_dir() and not RunFolder(path).agent.exists()
    return path if is_export else load_agent(path), str(path)


def _table_roles(agent: Any, folder: RunFolder, name: str, given: dict[str, Any]) -> dict[str, Any]:
    """The options that the run's own log was read with, or else the agent's columns; and over those, the `given`."""
    config = folder.read_config() if folder.config.exists() else None
    if config and config.log and "state" in config.log:
        roles = config.log | given
    elif not (columns := agent.columns):
        return given
    else:
        roles = _roles_of(columns, "catalogue" in given) | given
        if columns.episode != "episode" or _can_read(name, roles | {"episode": "episode"}):  # It is the default name.
            roles = {"episode": columns.episode} | roles
    used = {*roles["state"], *roles["action"], *roles.get("next_state", ()), *roles.get("features", ())}
    if "catalogue" not in roles or "features" in roles:
        for role in {"categorical", "amounts"} & (roles.keys() - given.keys()):
            roles[role] = [column for column in roles[role] if column in used]
    return roles


def _roles_of(columns: Any, has_catalogue: bool) -> dict[str, Any]:
    known, roles = [*columns.state, *columns.action], dict(columns.others)
    roles |= {"state": [x.name for x in columns.state], "action": [x.name for x in columns.action]}
    if catalogue := columns.catalogue:
        known, roles["action"] = list(columns.state), [catalogue.name]
    if catalogue and has_catalogue:
        known += catalogue.features
        roles |= {"features": [x.name for x in catalogue.features], "offered": catalogue.offered}
    roles["one_hot"] = {x.name: x.labels for x in known if x.one_hot}
    roles["categorical"] = [x.name for x in known if x.is_choice and not x.one_hot]
    roles["amounts"] = [x.name for x in known if not x.labels]
    return {role: value for role, value in roles.items() if value}


def _can_read(name: str, roles: dict[str, Any]) -> bool:
    try:
        log_files.read(name, roles)
    except ValueError as error:
        if "no column 'episode'" in str(error):
            return False
        raise
    return True
