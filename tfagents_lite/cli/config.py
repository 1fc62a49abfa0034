"""A run's `config.json`: all that is needed to repeat the run."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import tfagents_lite
from tfagents_lite import checks
from tfagents_lite.agents import written


@dataclasses.dataclass(frozen=True)
class Config:
    agent: str
    env: str
    seed: int
    steps: int = 100_000
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The agent's, from the recipe and `--set`. Parts are kept as text."""
    num_envs: int | None = None
    epochs: int = 20
    validation_episodes: int = 0
    workers: int = 0
    demonstrations: str | None = None
    info_metrics: dict[str, str] | None = None
    log: dict[str, Any] | None = None
    """Where `env` is a log file, which column is what."""
    processes: int = 1
    keep: str = "best"
    version: str = tfagents_lite.__version__

    def __post_init__(self) -> None:
        text = checks.instance(str, "text")
        object.__setattr__(self, "agent", written.agent_name(text("agent", self.agent)))
        text("env", self.env)
        checks.optional(text)("demonstrations", self.demonstrations)
        checks.instance(dict, "a JSON object")("arguments", self.arguments)
        checks.optional(checks.instance(dict, "a JSON object"))("log", self.log)
        checks.integer(0, 2**32 - 1)("seed", self.seed)
        checks.optional(checks.integer())("num_envs", self.num_envs)
        checks.one_of("best", "last")("keep", self.keep)
        if self.processes is None:  # As in the run folders of version 0.1.
            object.__setattr__(self, "processes", 1)
        for name, low in {"steps": 1, "epochs": 1, "validation_episodes": 0, "workers": 0, "processes": 1}.items():
            checks.integer(low)(name, getattr(self, name))

    @classmethod
    def read(cls, path: Path) -> "Config":
        try:
            return cls(**json.loads(path.read_bytes()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a run's config: {str(error).removeprefix('Config.__init__() ')}") from None

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2) + "\n"
