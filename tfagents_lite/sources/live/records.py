"""A live step as one NumPy record, and many of them as a rollout or a log."""

import itertools
import sys
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.core.catalogue import latest
from tfagents_lite.core.columns import Columns
from tfagents_lite.core.propensities import propensity_of
from tfagents_lite.core.trajectory import Nest, PolicyInput, Rollout, Trajectory
from tfagents_lite.logs import live_steps
from tfagents_lite.logs.log import Log
from tfagents_lite.models.policy import Policy

_SCALARS = {
    "ticket": np.int64,
    "previous": np.int64,
    "arrival": np.int64,
    "episode": np.int64,
    "step": np.int32,
    "named": bool,
    "reward": np.float64,
    "log_propensity": np.float32,
    "log_sample_prob": np.float32,
    "terminated": bool,
    "truncated": bool,
}


class Layout:
    """The fields of a record: `_SCALARS`, and one for each leaf of the observations, masks, states and action."""

    def __init__(self, policy: Policy, has_offers: bool) -> None:
        self._policy, inputs = policy, policy.input_specs()
        self._specs = {"observation": inputs.observation, "mask": inputs.action_mask, "state": inputs.state}
        self._specs |= {f"next_{name}": specs for name, specs in self._specs.items()}
        self._specs["sample"] = policy.codec.sample_specs()
        leaves = {name: tf.nest.flatten(specs) for name, specs in self._specs.items()}
        self._fields = {name: [f"{name}{index}" for index in range(len(specs))] for name, specs in leaves.items()}
        pairs = zip(itertools.chain(*self._fields.values()), itertools.chain(*leaves.values()), strict=True)
        nested = [(field, spec.dtype.as_numpy_dtype, tuple(spec.shape[1:])) for field, spec in pairs]
        self.has_offers = has_offers
        """With a catalogue, a record has the `Offer` that it chose from, and any whole one that `act` was given."""
        offers = [("offer", object), ("catalogue", object)] if has_offers else []
        self.dtype = np.dtype([*_SCALARS.items(), *nested, *offers])
        self.lists = [field for field, dtype, _ in nested if np.dtype(dtype).hasobject]
        """The fields that hold bytes of any length."""

    def blank(self, count: int) -> np.ndarray:
        records = np.zeros(count, self.dtype)
        self.empty_lists(records)
        return records

    def empty_lists(self, records: np.ndarray, prefix: str = "") -> None:
        for field in self.lists:
            if field.startswith(prefix):
                records[field] = b""
        if self.has_offers and not prefix:
            records["offer"] = records["catalogue"] = None

    def bytes_of(self, record: np.ndarray) -> int:
        return self.dtype.itemsize + sum(sys.getsizeof(data) for field in self.lists for data in record[field][0])

    def joined(self, records: Collection[np.ndarray]) -> np.ndarray:
        """`np.concatenate` would compare the dtypes of every pair, field by field."""
        if not self.lists:
            return np.frombuffer(b"".join(record.tobytes() for record in records), self.dtype)
        joined = np.empty(len(records), self.dtype)
        for index, record in enumerate(records):
            joined[index] = record[0]
        return joined

    def put(self, records: np.ndarray, **nests: Nest) -> None:
        for name, nest in nests.items():
            if fields := self._fields[name]:
                for field, leaf in zip(fields, tf.nest.flatten(nest), strict=True):
                    records[field] = leaf

    def get(self, records: np.ndarray, name: str) -> Nest:
        return tf.nest.pack_sequence_as(self._specs[name], [records[field].copy() for field in self._fields[name]])

    def rollout(self, records: np.ndarray, columns: int, with_propensities: bool) -> Rollout:
        """Episode after episode down each column. A step is cut unless the next row is what followed it."""
        records = by_episode(records)
        goes_on = self._goes_on(records) & np.append(np.diff(records["step"]) == 1, False)
        goes_on.reshape(columns, -1)[:, -1] = False
        starts = np.append(True, ~goes_on[:-1])
        elapsed = records["step"]
        reward, terminated = np.float32(records["reward"]), records["terminated"]
        seen = [self.get(records, f"{when}{x}") for when in ("", "next_") for x in ("observation", "mask", "state")]
        if self._policy.mask_size:
            seen[4] |= ~seen[4].any(axis=1, keepdims=True)
        inputs = PolicyInput(*seen[:3], np.float32(np.roll(reward, 1) * ~starts), elapsed)  # type: ignore[call-arg]
        successor = PolicyInput(*seen[3:], reward, elapsed + 1)  # type: ignore[call-arg]
        steps = Trajectory(inputs, self.get(records, "sample"), reward, terminated, ~goes_on & ~terminated, successor)
        steps, propensities = tf.nest.map_structure(
            lambda x: np.ascontiguousarray(x.reshape(columns, -1, *x.shape[1:]).swapaxes(0, 1)),
            (steps, records["log_sample_prob"] if with_propensities else ()),
        )
        return Rollout(steps, tf.nest.map_structure(lambda x: x[-1], steps.successor), propensities)

    def log(self, records: np.ndarray, columns: Columns | None, with_propensities: bool) -> Log:
        records, policy = by_episode(records), self._policy
        actions, goes_on = policy.codec.to_env(self.get(records, "sample")), self._goes_on(records)
        batches: dict[str, Any] = {
            "observations": self.get(records, "observation"),
            "actions": tf.nest.map_structure(np.asarray, actions),
            "next_observations": self.get(records, "next_observation"),
            "rewards": records["reward"].copy(),
            "terminated": records["terminated"].copy(),
            "times": (records["ticket"] - records["ticket"].min()).astype(np.float64),
        }
        batches |= live_steps.episode_batches(records, goes_on, batches["times"])
        if policy.mask_size:
            batches |= {"masks": self.get(records, "mask"), "next_masks": self.get(records, "next_mask")}
        if columns and columns.catalogue:
            batches["offers"] = records["offer"].copy()
            in_order = {id(offer): offer for offer in records["offer"][np.argsort(records["ticket"])][::-1]}
            items = latest(reversed(in_order.values()))
            newest = records["catalogue"][records["ticket"].argmax()] or columns.catalogue.items
            columns = replace(columns, catalogue=replace(columns.catalogue, items=items, newest=newest))
        if with_propensities:
            batches["propensities"] = propensity_of(records["log_propensity"].copy(), policy.env_spaces.action).numpy()
        return Log.trusted(batches, policy.env_spaces, columns)

    def _goes_on(self, records: np.ndarray) -> np.ndarray:
        leaves = ([records[field] for field in self._fields[name]] for name in ("observation", "next_observation"))
        return live_steps.goes_on(records, *leaves)


def by_episode(records: np.ndarray) -> np.ndarray:
    return records[np.lexsort((records["ticket"], records["episode"]))]
