"""An export, put to a log's rows, acts as its agent does."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from tables import OFFER_ROLES, offers

import tfagents_lite as rl
from tfagents_lite.analysis.candidates import Candidate
from tfagents_lite.analysis.exported import Exported


def fitted(log, folder, **options):
    agent = rl.BC(seed=0, hidden_units=(4,), run_eagerly=True, **options)
    agent.fit(log, 1, epochs=1, verbose=0)
    return agent, Exported(agent.export(folder))


def test_a_table_is_read_by_its_labels(tmp_path):
    agent, export = fitted(rl.Log.from_frame(offers(60), **OFFER_ROLES), tmp_path)
    frame = offers(60, seed=1).replace({"none": "bag", "north": "east"})
    log = rl.Log.from_frame(frame, **OFFER_ROLES)
    is_south = (frame.region == "south").to_numpy()
    wanted = agent.predict(frame[is_south]).offer.to_numpy()
    for policy in (agent, export):
        actions, known = Candidate(policy, log, log.env_spaces, 0).act(log.observations)
        assert not known[~is_south].any() and (known[is_south] == (wanted != "none")).all()
        assert list(np.array(log.labels["offer"])[actions[known]]) == list(wanted[wanted != "none"])
    with pytest.raises(ValueError, match="takes the columns of a table"):
        rl.estimate_value("random", rl.Log.from_arrays([0.5], [0], rewards=[1]), against=tmp_path)


@pytest.mark.parametrize("candidates", [None, "items"])
def test_arrays_lists_and_masks_reach_it(tmp_path, candidates):
    random = np.random.default_rng(0)
    seen = {"items": random.normal(size=(60, 3, 2)), "hour": random.random(60)}
    masks = random.random((60, 3)) < [1, 0.7, 0.7]
    given = {"rewards": random.random(60), "propensities": np.full(60, 0.4), "action_masks": masks}
    log = rl.Log.from_arrays(seen, np.zeros(60, int), action_space=Discrete(3), **given)
    agent, export = fitted(log, tmp_path, candidates=candidates)
    actions, known = Candidate(export, log, agent.policy.env_spaces, 0).act(log.observations, masks)
    assert known.all() and (actions == agent.predict(seen, action_mask=masks)).all()
    if candidates:
        assert rl.estimate_value(agent, log, against=tmp_path).differing == 0


def test_masks_follow_their_labels():
    ours, theirs = (rl.Log.from_frame(x, **OFFER_ROLES) for x in (offers(60), offers(60).replace({"none": "bag"})))
    assert (ours.labels["offer"], theirs.labels["offer"]) == (["café", "gift", "none"], ["bag", "café", "gift"])
    masks = ours.columns.masks_in(theirs.columns, np.array([[True, False, True]]))
    assert masks.tolist() == [[False, True, False]]
    log = rl.Log.from_frame(offers(60).replace({"none": "gift"}), **OFFER_ROLES)
    batches = {"observations": log.observations, "actions": log.actions, "masks": np.eye(2, dtype=bool)[log.actions]}
    moved = rl.Log.trusted(batches, log.env_spaces, log.columns).in_columns(theirs.columns)
    np.testing.assert_array_equal(moved.batch("masks"), np.eye(3, dtype=bool)[log.actions + 1])
