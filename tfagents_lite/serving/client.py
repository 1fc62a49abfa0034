"""`agent.actor()`, with the policy on a server."""

import os
import reprlib
from collections.abc import Mapping
from typing import Any, Self
from urllib.parse import urlsplit

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Discrete, Tuple

from tfagents_lite import checks
from tfagents_lite.core.catalogue import Offer
from tfagents_lite.core.masks import flat_mask, flat_masks, mask_rows
from tfagents_lite.journal.journal import Journal
from tfagents_lite.reading.reader import AnyLengthReader
from tfagents_lite.serving import protocol, transports
from tfagents_lite.serving.catalogue_requests import CatalogueRequests
from tfagents_lite.serving.decider import Decider
from tfagents_lite.serving.padding import Layout
from tfagents_lite.serving.protocol import Arrays, NotFound, Spec, named_columns, named_leaves

_TRANSPORTS: dict[str, Any] = {"http": transports.Rest, "https": transports.Rest, "grpc": transports.Grpc}


class Client:
    """Plays one episode, or a batch of them, through TensorFlow Serving or the embedded server, and holds the memory.

    A refused request raises `ValueError`, and a server that does not answer raises `ConnectionError`. Either
    leaves the memory as it was, so the step can be sent again.

    Args:
        url: `http://host:port` or `https://host:port` for REST, `grpc://host:port` for gRPC.
        name: the model's name.
        deterministic: whether to act greedily, or to explore. By default a call is greedy, and `act` explores.
        version: a version to insist on. By default the server's newest answers, but a policy with memory
            plays each episode on the version that began it.
        action_space: the env's. Only Dict and Tuple actions need it: a signature does not say how they nest.
        timeout: seconds to wait for an answer.
        journal: a SQLite file, for the decisions of `act` and the rewards of `observe`.

    Attributes:
        last_version: the version that gave the last answer. TensorFlow Serving's REST API does not say, so there
            it is None unless the request named one.
    """

    def __init__(
        self,
        url: str,
        name: str,
        *,
        deterministic: bool | None = None,
        version: int | None = None,
        action_space: gym.Space | None = None,
        timeout: float = 30.0,
        journal: str | os.PathLike[str] | None = None,
    ) -> None:
        parts = urlsplit(url)
        if parts.scheme not in _TRANSPORTS or not parts.netloc:
            raise ValueError(f"url must be like http://localhost:8501 or grpc://localhost:8500, not {url!r}.")
        deterministic = checks.optional(checks.flag)("deterministic", deterministic)
        signature_name = protocol.SAMPLE if deterministic is False else protocol.GREEDY
        self._version = checks.optional(checks.integer(0))("version", version)
        timeout = checks.positive("timeout", timeout)
        self._action_space = action_space
        self.last_version: int | None = None
        self._state: np.ndarray | None = None
        self._playing = np.zeros(0, bool)
        """For each row of `_state`, whether its episode has begun."""
        self._versions: list[int | None] = []
        """For each row of `_state`, the version that wrote it. One version's memory means nothing to another."""
        self._layout: Layout | None = None
        self._catalogue: CatalogueRequests | None = None
        self._starting_version: int | None = None
        self._transport = _TRANSPORTS[parts.scheme](parts, name, signature_name, timeout)
        self._decider: Decider | None = None
        try:
            if journal is not None:
                self._decider = Decider(self._transport, name, self._version, not deterministic, Journal(journal))
                if action_space is None and not (form := self._decider.newest.form).columns:
                    self._action_space = form.env_spaces.action
            self._take_signature(*self._transport.specs(self._version))
        except Exception:
            self.close()
            raise

    def reset(self, rows: Any = None) -> None:
        """Starts a new episode. For a batch, `rows` can say where: one bool a row, like `terminated | truncated`."""
        if rows is not None:
            ended = np.asarray(rows)
            if ended.dtype != bool or ended.ndim != 1 or (self._state is not None and len(ended) != len(self._state)):
                raise ValueError(f"rows must hold one bool for each row of the batch, not {rows!r}.")
            if self._state is not None and (playing := self._playing & ~ended).any():
                self._playing = playing
                return
        self._state = None

    def __call__(self, observation: Any, reward: Any = 0.0, action_mask: Any = None, *, catalogue: Any = None) -> Any:
        """The action for one observation, or the actions for a batch. `reward` is what the previous action earned.

        A batch has the structure of one observation, with a leading axis on each array, as a vector env gives it.
        A model of a table takes a dict of its columns, and gives one. Lists may have any lengths, as in `predict`.
        So may a `catalogue`, which by default is the one that the model learnt with.
        """
        starts_an_episode = self._state is None or not self._playing.all()
        if "next_state" in self._wanted and starts_an_episode and self._version is None:
            self._look_for_a_new_version()
        if self._catalogue and action_mask is None:
            outputs, single, offers = self._choose_item(observation, catalogue)
            cells = self._catalogue.columns.decode_actions(self._catalogue.places(outputs), offers)
            return {name: ids.tolist()[0] if single else ids for name, ids in cells.items()}
        if catalogue is not None and not self._catalogue:
            raise ValueError("This model did not learn from a log with a catalogue, so it cannot take catalogue=...")
        inputs, single = self._read(observation, reward, action_mask)
        if "next_state" in self._wanted:
            outputs = self._predict_with_memory(inputs)
        else:
            outputs, self.last_version = self._transport.predict(self._version, inputs, self._wanted)
        if self._is_table:
            return {x: outputs[x].tolist()[0] if single else outputs[x] for x in self._action_names.values()}
        return self._action(self._action_space, (), outputs, single)

    def act(
        self,
        observation: Any,
        episode: Any = None,
        action_mask: Any = None,
        *,
        ticket: Any = None,
        catalogue: Any = None,
    ) -> tuple[Any, Any]:
        """One action, and the ticket for `observe`, as in `online`. The decision is in the journal when it returns."""
        decider = self._require_journal("act")
        action, ticket, self.last_version = decider.act(observation, episode, action_mask, ticket, catalogue)
        return action, ticket

    def observe(
        self,
        ticket: Any,
        reward: float,
        next_observation: Any = None,
        terminated: bool = False,
        truncated: bool = False,
        next_action_mask: Any = None,
        *,
        next_catalogue: Any = None,
    ) -> None:
        """Writes what an action led to, as in `online`. The server is not asked."""
        outcome = reward, next_observation, terminated, truncated, next_action_mask
        self._require_journal("observe").journal.observe(ticket, *outcome, next_catalogue=next_catalogue)

    @property
    def pending(self) -> int:
        """The journal's tickets that wait for `observe`."""
        return self._require_journal("pending").journal.pending

    def close(self) -> None:
        self._transport.close()
        if self._decider:
            self._decider.journal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def _require_journal(self, verb: str) -> Decider:
        if not self._decider:
            raise ValueError(
                f'{verb} needs a journal to keep the decisions in: Client(url, name, journal="decisions.db").'
            )
        return self._decider

    def _choose_item(self, rows: Any, catalogue: Any, may_be_stale: bool = True) -> tuple[Arrays, bool, list[Offer]]:
        """The outputs, whether there was a single row, and the offers. A new version may have other labels or items."""
        requests = self._catalogue
        assert requests
        try:
            inputs, single, offers = requests.read(rows, catalogue)
            if "next_state" in self._wanted:
                return self._predict_with_memory(inputs | self._memory(len(offers), 0.0)), single, offers
            outputs, self.last_version = self._transport.predict(self._version, inputs, self._wanted)
            requests.check_current(outputs)
            return outputs, single, offers
        except ValueError:
            if may_be_stale and self._state is None and self._version is None:
                self._look_for_a_new_version()
            if not self._catalogue or self._catalogue.digest == requests.digest:
                raise
        return self._choose_item(rows, catalogue, may_be_stale=False)

    def _look_for_a_new_version(self) -> None:
        """New episodes start on the newest version. If its tensors differ, it must wait until every row has ended."""
        specs, version = self._transport.specs(None)
        if self._state is None or specs == self._specs:
            self._take_signature(specs, version)

    def _predict_with_memory(self, inputs: Arrays) -> Arrays:
        """One request for each version that has an episode under way, or starts one."""
        versions = [self._starting_version] * len(inputs["state"])
        if self._state is not None:
            pairs = zip(self._versions, self._playing, strict=True)
            versions = [version if playing else self._starting_version for version, playing in pairs]
        outputs = {name: np.empty((len(versions), *spec.shape), spec.dtype) for name, spec in self._wanted.items()}
        for version in dict.fromkeys(versions):
            rows = np.flatnonzero([x == version for x in versions])
            try:
                answer, _ = self._transport.predict(version, {k: x[rows] for k, x in inputs.items()}, self._wanted)
            except NotFound as error:
                if self._version is not None or self._state is None:
                    raise
                raise ValueError(
                    f"Version {version} left the server during the episodes of rows {reprlib.repr(rows.tolist())}, and "
                    "no other can use their memory. Call reset() to go on with the newest version and an empty memory."
                ) from error
            for name in outputs:
                outputs[name][rows] = answer[name]
        self._state, self._versions, self._playing = outputs["next_state"], versions, np.ones(len(versions), bool)
        self.last_version = max(filter(None, versions), default=None)
        return outputs

    def _take_signature(self, specs: transports.Signature, version: int | None) -> None:
        if not any(spec.is_list for spec in specs[0].values()):
            self._layout = self._catalogue = None
        elif not self._layout or version is None or version != self._starting_version:
            self._take_lists(version, masked="action_mask" in specs[0])
        self._specs, self._starting_version = specs, version
        self._inputs, outputs = specs
        leaves = named_leaves("action", self._action_space, taken=self._inputs)
        served = sorted(name for name in outputs if name.startswith("action"))
        self._is_table = not served or not any(name.startswith("observation") for name in self._inputs)
        if self._is_table:
            served = [name for name in outputs if name not in protocol.ESTIMATES]
            leaves = {name: ((name,), None) for name in served}
        elif sorted(leaves) != served:
            raise ValueError(f"The model's actions are {served}: pass action_space=env.action_space, with those parts.")
        self._action_names = {path: name for name, (path, _) in leaves.items()}
        self._wanted = {name: outputs[name] for name in (*served, "next_state") if name in outputs}
        # In a model with no memory, "state" and "reward" can only be columns of a table.
        extras = ("action_mask", "state", "reward") if "next_state" in outputs else ("action_mask",)
        self._extras = [name for name in extras if name in self._inputs]

    def _take_lists(self, version: int | None, masked: bool) -> None:
        """A signature does not say how its arrays make up lists, so the model is asked for its spaces."""
        self._layout = Layout.from_json(description := transports.describe(self._transport, version)[0])
        self._catalogue = CatalogueRequests(description) if "catalogue" in description else None
        self._reader = AnyLengthReader(self._layout.env_spaces, masked)

    def _read(self, observation: Any, reward: Any, mask: Any) -> tuple[Arrays, bool]:
        """The model's inputs as a batch, and whether there was a single observation."""
        if mask is not None and "action_mask" not in self._inputs:
            own = observation.get("action_mask") if isinstance(observation, Mapping) else None
            if own is None or not np.array_equal(flat_mask(own), flat_mask(mask)):
                raise ValueError("This model takes no action_mask, other than one that is part of the observation.")
        if self._layout:
            inputs, single = self._read_lists(self._layout, observation, mask)
        else:
            inputs, single = self._read_arrays(observation, mask)
        return inputs | self._memory(len(next(iter(inputs.values()))), reward), single

    def _read_lists(self, layout: Layout, observation: Any, mask: Any) -> tuple[Arrays, bool]:
        arrays, single = self._reader.observations(observation, only_one=False)
        inputs = layout.pad(arrays)
        if "action_mask" in self._inputs:
            legal = self._reader.masks_with(observation, arrays, mask, needed=True)
            inputs["action_mask"] = layout.pad_mask(legal, inputs)
        return inputs, single

    def _read_arrays(self, observation: Any, mask: Any) -> tuple[Arrays, bool]:
        if self._is_table:
            columns = named_columns(dict(observation), self._extras)
            given = {name: observation[column] for name, column in columns.items()}
        elif "observation" in self._inputs:
            given = {"observation": observation}
        else:
            given = {name: leaf for name, (_, leaf) in named_leaves("observation", observation).items()}
        specs = {name: spec for name, spec in self._inputs.items() if name not in self._extras}
        leaves = {name: _array(name, given.get(name), spec) for name, spec in specs.items()}
        batches = {x.shape[: x.ndim - len(specs[name].shape)] for name, x in leaves.items()}
        if len(batches) > 1:
            raise ValueError(f"The parts of the observation have different batch shapes: {sorted(batches)}.")
        (batch,) = batches
        count = batch[0] if batch else 1
        inputs = {name: x if batch else x[None] for name, x in leaves.items()}
        if "action_mask" in self._inputs:
            inputs["action_mask"] = _masks(mask, count, *self._inputs["action_mask"].shape)
        return inputs, not batch

    def _memory(self, count: int, reward: Any) -> Arrays:
        """The state and the last reward, where the model takes them. Both are 0 as an episode starts."""
        specs = {name: self._inputs[name] for name in ("state", "reward") if name in self._extras}
        inputs: Arrays = {name: np.zeros((count, *spec.shape), spec.dtype) for name, spec in specs.items()}
        if self._state is None:
            return inputs
        if count != len(self._state):
            raise ValueError(f"The client holds {len(self._state)} episodes, not {count}: reset() it to play others.")
        inputs["state"][self._playing] = self._state[self._playing]
        if "reward" in specs:
            earned = _array("reward", reward, specs["reward"])
            if earned.size not in (1, count):
                raise ValueError(f"reward must be one number, or one for each of {count} rows, not {earned.size}.")
            np.copyto(inputs["reward"], earned, where=self._playing)
        return inputs

    def _action(self, space: Any, path: tuple[Any, ...], outputs: Arrays, single: bool) -> Any:
        if isinstance(space, Dict):
            return {key: self._action(part, (*path, key), outputs, single) for key, part in space.items()}
        if isinstance(space, Tuple):
            return tuple(self._action(part, (*path, index), outputs, single) for index, part in enumerate(space))
        batch = outputs[self._action_names[path]]
        if not single:
            return batch
        is_choice = isinstance(space, Discrete) or (space is None and batch.dtype.kind in "iu")
        return batch[0] if is_choice else batch[0, ...]


def _array(name: str, value: Any, spec: Spec) -> np.ndarray:
    """One value or a batch, in the signature's dtype."""
    given = np.asarray(value)
    if spec.dtype == object:
        if given.ndim > 1 or not all(isinstance(label, str) for label in given.flat):
            raise ValueError(f"The model needs {name}, but it is missing or is not text.")
        return given.astype(object)
    if given.dtype.kind not in "biuf":
        raise ValueError(f"The model needs {name}, but it is missing or is not numbers.")
    if spec.shape not in (given.shape, given.shape[1:]):
        raise ValueError(
            f"{name} has shape {given.shape}, but must have {spec.shape}, with or without a leading batch axis."
        )
    with np.errstate(invalid="ignore", over="ignore"):
        array = given.astype(spec.dtype)
    if spec.dtype.kind != "f" and not np.array_equal(array, given):
        raise ValueError(f"{name} holds a value that is not {spec.dtype}.")
    return array


def _masks(mask: Any, count: int, size: int) -> np.ndarray:
    """`[count, size]`, from one mask for all rows, or one for each."""
    if mask is None:
        raise ValueError("The model needs action_mask, but it is missing.")
    return mask_rows(flat_masks(mask, count, size) if count > 1 else flat_mask(mask), count, size)
