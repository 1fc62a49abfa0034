"""Reads answered decisions back as batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfagents_lite.journal.file import File
from tfagents_lite.journal.form import Form
from tfagents_lite.journal.journal import NEXT_STEP


class Step(NamedTuple):
    previous: int
    number: int
    """Of its reward. With `previous`, that is its span among an agent's `Marks`."""
    id: int
    first: int
    """The id of its episode's first decision."""
    step: int
    named: bool
    episode: str
    time: float
    form: int
    inputs: bytes
    mask: bytes | None
    action: str
    propensity: float | None
    internals: bytes | None
    reward: float
    terminated: bool
    truncated: bool
    next_inputs: bytes | None
    next_mask: bytes | None
    later_inputs: bytes | None
    later_mask: bytes | None
    """Of the episode's next `act`, where only that shows the next mask."""


_STEPS = f"""
    SELECT previous, number, d.id, coalesce(d.first, d.id), d.step, d.named, d.episode, d.time, d.form,
        d.inputs, d.mask, d.action, d.propensity, d.internals,
        reward, terminated, truncated, next_inputs, next_mask, n.inputs, n.mask
    FROM decisions d JOIN rewards ON decision = d.id LEFT JOIN decisions n ON n.id = CASE
        WHEN d.mask IS NOT NULL AND next_mask IS NULL AND d.named AND NOT (terminated OR truncated)
        THEN (SELECT n.id FROM decisions n WHERE {NEXT_STEP}) END"""


def select(file: File, condition: str, values: Any) -> list[Step]:
    return list(map(Step._make, file.read(f"{_STEPS} WHERE {condition}", values)))


def unpack(steps: Sequence[Step], form: Form) -> dict[str, Any]:
    """Under the names of a log's batches. A step with no next observation gets its own, with empty lists."""
    # Candidates may have come and gone since `observe`, so their mask brings its own observation.
    has_candidates = bool(form.env_spaces.picks)
    successors = [x.later_inputs if has_candidates and x.later_inputs else x.next_inputs for x in steps]
    observations, offers = form.unpack_inputs([x.inputs for x in steps])
    or_own = [successor or x.inputs for successor, x in zip(successors, steps, strict=True)]
    batches = {
        "observations": observations,
        "next_observations": form.unpack_inputs(or_own, list(map(bool, successors)))[0],
        "actions": form.unpack_actions([x.action for x in steps], offers),
        "rewards": np.array([x.reward for x in steps], np.float64),
        "propensities": np.array([x.propensity for x in steps], np.float64),  # NaN where it is not known.
        "terminated": np.array([x.terminated for x in steps], bool),
        "truncated": np.array([x.truncated for x in steps], bool),
        "spans": np.array([(x.previous, x.number) for x in steps], np.int64),
    }
    if form.catalogue:
        batches["offers"] = offers
    if form.masked:
        batches["masks"] = form.unpack_masks([x.mask for x in steps])
        batches["next_masks"] = form.unpack_masks([x.next_mask or x.later_mask for x in steps])
    return batches
