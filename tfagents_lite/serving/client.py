"""`agent.actor()`, with the policy on a server."""

import os
import reprlib
from typing import Any, Self
from urllib.parse import urlsplit

import gymnasium as gym
import numpy as np

from tfagents_lite import checks
from tfagents_lite.core.catalogue import Offer
from tfagents_lite.journal.journal import Journal
from tfagents_lite.serving import protocol, transports
from tfagents_lite.serving.decider import Decider
from tfagents_lite.serving.protocol import Arrays, NotFound
from tfagents_lite.serving.signature_requests import SignatureRequests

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
        self._requests: SignatureRequests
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
        if self._requests.has_memory and starts_an_episode and self._version is None:
            self._look_for_a_new_version()
        if self._requests.catalogue and action_mask is None:
            outputs, single, offers = self._choose_item(observation, catalogue)
            items = self._requests.catalogue  # That of the version which answered.
            cells = items.columns.decode_actions(items.places(outputs), offers)
            return {name: ids.tolist()[0] if single else ids for name, ids in cells.items()}
        if catalogue is not None and not self._requests.catalogue:
            raise ValueError("This model did not learn from a log with a catalogue, so it cannot take catalogue=...")
        inputs, single = self._requests.read(observation, action_mask)
        inputs |= self._memory(len(next(iter(inputs.values()))), reward)
        if self._requests.has_memory:
            outputs = self._predict_with_memory(inputs)
        else:
            outputs, self.last_version = self._transport.predict(self._version, inputs, self._requests.wanted)
        return self._requests.action(outputs, single)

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
        requests = self._requests.catalogue
        assert requests
        try:
            inputs, single, offers = requests.read(rows, catalogue)
            if self._requests.has_memory:
                return self._predict_with_memory(inputs | self._memory(len(offers), 0.0)), single, offers
            outputs, self.last_version = self._transport.predict(self._version, inputs, self._requests.wanted)
            requests.check_current(outputs)
            return outputs, single, offers
        except ValueError:
            if may_be_stale and self._state is None and self._version is None:
                self._look_for_a_new_version()
            if not self._requests.catalogue or self._requests.catalogue.digest == requests.digest:
                raise
        return self._choose_item(rows, catalogue, may_be_stale=False)

    def _look_for_a_new_version(self) -> None:
        """New episodes start on the newest version. If its tensors differ, it must wait until every row has ended."""
        specs, version = self._transport.specs(None)
        if self._state is None or specs == self._requests.specs:
            self._take_signature(specs, version)

    def _predict_with_memory(self, inputs: Arrays) -> Arrays:
        """One request for each version that has an episode under way, or starts one."""
        versions = [self._starting_version] * len(inputs["state"])
        if self._state is not None:
            pairs = zip(self._versions, self._playing, strict=True)
            versions = [version if playing else self._starting_version for version, playing in pairs]
        wanted = self._requests.wanted
        outputs = {name: np.empty((len(versions), *spec.shape), spec.dtype) for name, spec in wanted.items()}
        for version in dict.fromkeys(versions):
            rows = np.flatnonzero([x == version for x in versions])
            try:
                answer, _ = self._transport.predict(version, {k: x[rows] for k, x in inputs.items()}, wanted)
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
        if version is not None and version == self._starting_version and specs == self._requests.specs:
            return  # With memory each episode starts here, and `describe` would cost it a request.
        # A signature does not say how its arrays make up lists, so the model is asked for its spaces.
        has_lists = any(spec.is_list for spec in specs[0].values())
        description = transports.describe(self._transport, version)[0] if has_lists else None
        self._requests, self._starting_version = SignatureRequests(specs, description, self._action_space), version

    def _memory(self, count: int, reward: Any) -> Arrays:
        """The state and the last reward, where the model takes them. Both are 0 as an episode starts."""
        inputs = self._requests.empty_memory(count)
        if self._state is None:
            return inputs
        if count != len(self._state):
            raise ValueError(f"The client holds {len(self._state)} episodes, not {count}: reset() it to play others.")
        inputs["state"][self._playing] = self._state[self._playing]
        if "reward" in inputs:
            np.copyto(inputs["reward"], self._requests.read_reward(reward, count), where=self._playing)
        return inputs
