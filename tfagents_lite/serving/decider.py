"""`Client.act`: asks a served model for one action, and writes the decision to a journal.

The client imports this, so it must not import TensorFlow.
"""

import threading
from contextlib import suppress
from typing import Any

import numpy as np

from tfagents_lite.core import spaces
from tfagents_lite.journal.form import Form, Request
from tfagents_lite.journal.journal import Journal, Names
from tfagents_lite.reading.outcome import NEEDS_EPISODE, foreign_episode
from tfagents_lite.reading.reader import AnyLengthReader
from tfagents_lite.serving import protocol, transports
from tfagents_lite.serving.catalogue_requests import CatalogueRequests
from tfagents_lite.serving.padding import Layout
from tfagents_lite.serving.protocol import PROPENSITY, Arrays, NotFound, named_leaves

_KEPT_VERSIONS = 4


class Model:
    """One version on the server: the way from a request to its inputs, and from its outputs to a packed action."""

    def __init__(
        self, journal: Journal, version: int | None, specs: transports.Signature, description: dict[str, Any]
    ) -> None:
        self.version, (self._inputs, outputs) = version, specs
        self.state = self._inputs["state"] if "next_state" in outputs else None
        if self.state and "reward" in self._inputs:
            raise ValueError("act cannot take a policy with previous_action_reward, since a reward may come late.")
        traits = {"memory": description["memory"], "internals": ["Client"]}
        self.form = form = Form.from_json(description | {"traits": traits}, journal.catalogue)
        self.form_id = journal.register(form)
        self._catalogue = CatalogueRequests(description) if form.catalogue else None
        self._lists = None
        if form.env_spaces.lists and not form.columns:
            self._lists = Layout(form.env_spaces), AnyLengthReader(form.env_spaces, form.masked)
        self.has_amounts = spaces.has_floats(form.env_spaces.action)
        """Then a greedy action has no density, and so no propensity."""
        self._names = description["names"]
        wanted = (*self._names["actions"], PROPENSITY, "next_state")
        self.wanted = {name: outputs[name] for name in wanted if name in outputs}

    def inputs(self, request: Request, given: Any, action_mask: Any) -> Arrays:
        if self._catalogue:
            return self._catalogue.inputs(request.observation, request.offers or ())
        takes_mask = "action_mask" in self._inputs
        if self._lists:
            layout, reader = self._lists
            return layout.read(reader, given, action_mask, only_one=True, takes_mask=takes_mask)[0]
        if columns := self.form.columns:
            cells = columns.served_cells(request.observation)
            inputs = {name: cells[column] for name, column in self._names["observations"].items()}
        else:
            if action_mask is not None and not takes_mask:
                raise ValueError("This model takes no action_mask, other than one that is part of the observation.")
            inputs = {name: x for name, (_, x) in named_leaves("observation", request.observation).items()}
        return inputs | {"action_mask": request.legal} if takes_mask else inputs

    def action(self, outputs: Arrays, request: Request) -> str:
        form, names = self.form, self._names["actions"]
        if self._catalogue:
            return form.pack_action(self._catalogue.places(outputs), request.offers)
        if not form.columns:
            return form.pack_action(spaces.pack(form.env_spaces.action, [outputs[name] for name in names]), None)
        return form.pack_cells({column: outputs[name] for name, column in names.items()})


class Decider:
    """Any thread may call it, and one at a time is served.

    Args:
        version: one to insist on, or None for the newest.
    """

    def __init__(self, transport: Any, name: str, version: int | None, explores: bool, journal: Journal) -> None:
        self._transport, self._name, self._pinned, self.journal = transport, name, version, journal
        self._signature = protocol.SAMPLE if explores else protocol.GREEDY
        self._models: dict[int | None, Model] = {}
        self._lock = threading.Lock()
        self.newest = self._model(version)
        # TensorFlow Serving's REST reply does not say which version gave it, so there each request must name one.
        self._replies_name_versions = self._describe(version)[1] is not None

    def act(self, given: Any, episode: Any, action_mask: Any, ticket: Any, catalogue: Any) -> tuple[Any, Any, Any]:
        """The action, the ticket, and the version that decided."""
        journal, arguments = self.journal, (given, action_mask, catalogue)
        names = journal.names(ticket, episode)
        if ticket is not None and (earlier := journal.earlier(names, *arguments)):  # A retry needs no server.
            return earlier.action, ticket, earlier.version
        with self._lock:
            model, request, outputs = self._ask(names, arguments)
        is_certain = self._signature == protocol.GREEDY and not model.has_amounts
        is_first = journal.decide(
            names,
            request,
            model=self._name,
            version=model.version,
            form=model.form_id,
            action=(action := model.action(outputs, request)),
            propensity=outputs[PROPENSITY].item() if PROPENSITY in outputs else 1.0 if is_certain else None,
            internals=outputs["next_state"].tobytes() if model.state else None,
        )
        if not is_first:  # Another writer had the same ticket, and its action stands.
            return self.act(given, episode, action_mask, ticket, catalogue)
        return model.form.answer(action, given), names.ticket if ticket is None else ticket, model.version

    def _ask(self, names: Names, arguments: tuple[Any, ...]) -> tuple[Model, Request, Arrays]:
        """The answer always comes from the version by whose columns the request was read."""
        if self.newest.state and (going_on := self._episode_under_way(names)):
            model, state = going_on
            return model, *self._predict(model, model.version, state, *arguments)[:2]
        if not self._replies_name_versions:
            self.newest = self._model(None)
        while True:
            model = self.newest
            asked = self._pinned if self._replies_name_versions else model.version
            try:
                request, outputs, answered = self._predict(model, asked, None, *arguments)
                if answered == model.version:
                    return model, request, outputs
                self._replies_name_versions, self.newest = answered is not None, self._model(answered)
            except ValueError:  # A new version may know this label, or have taken the place of the one that was asked.
                self.newest = self._model(self._pinned)
                if self.newest.version == model.version:
                    raise

    def _predict(
        self, model: Model, version: int | None, state: bytes | None, given: Any, action_mask: Any, catalogue: Any
    ) -> tuple[Request, Arrays, int | None]:
        request = model.form.read(given, action_mask, catalogue)
        inputs = model.inputs(request, given, action_mask)
        if spec := model.state:
            inputs["state"] = (
                np.frombuffer(state, spec.dtype)[None] if state else np.zeros((1, *spec.shape), spec.dtype)
            )
        outputs, answered = self._transport.predict(version, inputs, model.wanted, self._signature)
        return request, outputs, answered

    def _episode_under_way(self, names: Names) -> tuple[Model, bytes] | None:
        """The version that began it, since one version's memory means nothing to another; and that memory."""
        has_memory = self.newest.form.traits["memory"]
        if has_memory and not names.named:
            raise ValueError(NEEDS_EPISODE)
        if last := self.journal.last_step(names):
            is_served = self.journal.form(last.form).traits.get("internals") == ["Client"]
            if is_served and last.model == self._name and last.internals:
                with suppress(NotFound):
                    return self._model(last.version), last.internals
            if has_memory:
                raise foreign_episode(names.episode)
        return None

    def _model(self, version: int | None) -> Model:
        """It asks the server each time, and so raises `NotFound` for a version that has left."""
        specs, version = self._transport.specs(version, self._signature)
        if version not in self._models or version is None:
            description = self._describe(version)[0]
            self._models = dict(list(self._models.items())[1 - _KEPT_VERSIONS :])
            self._models[version] = Model(self.journal, version, specs, description)
        return self._models[version]

    def _describe(self, version: int | None) -> tuple[dict[str, Any], int | None]:
        try:
            description, answered = transports.describe(self._transport, version)
        except NotFound:
            raise
        except ValueError:
            description, answered = {}, None
        if "names" not in description:
            raise ValueError("This model does not describe itself, as a journal needs: export the agent again.")
        return description, answered
