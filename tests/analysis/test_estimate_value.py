"""Estimates from logs whose truth is known."""

import numpy as np
import pytest
from tables import BEST_OFFER, CHAIN_ROLES, OFFER_ROLES, investments, offers

import tfagents_lite as rl


def best(row):
    return BEST_OFFER[row["region"]]


@pytest.fixture(scope="module", autouse=True)
def brief():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tfagents_lite.log_models.ensemble.ROUNDS", 10)
        yield


@pytest.fixture(scope="module")
def log():
    return rl.Log.from_frame(offers(), propensity="chance", **OFFER_ROLES)


def test_weighting_is_the_plain_sum(log):
    frame = offers()
    weights = 3 * (frame.offer == frame.region.map(BEST_OFFER))
    assert rl.estimate_value(best, log, method="ips").mean == pytest.approx((weights * frame.profit).mean())
    assert rl.estimate_value(best, log, method="snips").mean == pytest.approx(np.average(frame.profit, weights=weights))


@pytest.mark.parametrize(("policy", "truth"), [(best, 6000), ("random", 5333), (lambda _: {"offer": "none"}, 5000)])
def test_the_interval_holds_the_truth(log, policy, truth):
    found = rl.estimate_value(policy, log)
    assert found.reliable and found.coverage > 0.95 and found.low < truth < found.high < found.low + 100
    assert found.logged == pytest.approx(offers().profit.mean()) and "95%" in str(found)


def test_without_propensities_it_still_knows_what_the_log_cannot_tell():
    frame = offers().query("not (region == 'north' and offer == 'gift')")
    log = rl.Log.from_frame(frame, **OFFER_ROLES)
    assert (found := rl.estimate_value(best, log)).reliable and found.low < 6000 < found.high
    with pytest.warns(UserWarning, match="cannot tell.*supports its action in only"):
        found = rl.estimate_value(lambda _: "gift", log)
    assert not found.reliable and found.coverage == pytest.approx((frame.region == "south").mean(), abs=0.02)
    with pytest.raises(ValueError, match="needs a log with propensities"):
        rl.estimate_value(best, log, method="ips")


def test_episodes_are_judged_whole_by_a_model_and_by_weights():
    frame = investments(2000, years=3).assign(chance=0.5)
    log = rl.Log.from_frame(frame, propensity="chance", **CHAIN_ROLES)
    for method in ("model", "snips"):
        found = rl.estimate_value(lambda _: 1, log, method=method)
        assert found.reliable and found.low <= 2 * 3 - 3 <= found.high and found.mean == pytest.approx(3, abs=0.2)


def test_a_policy_that_is_none_is_refused_and_a_label_that_was_never_logged_has_no_coverage(log):
    with pytest.raises(TypeError, match="must be an agent"):
        rl.estimate_value("best", log)
    with pytest.warns(UserWarning, match="cannot tell"):
        assert rl.estimate_value(lambda _: "car", log).coverage == 0
