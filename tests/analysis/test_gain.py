"""The difference between two policies, on logs whose truth is known."""

import numpy as np
import pandas as pd
import pytest
from tables import BEST_OFFER, CHAIN_ROLES, OFFER_ROLES, investments, offers

import tfagents_lite as rl

pytestmark = pytest.mark.filterwarnings("ignore:This log cannot tell")


@pytest.fixture(scope="module", autouse=True)
def brief():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tfagents_lite.log_models.ensemble.ROUNDS", 10)
        yield


def best(row):
    return BEST_OFFER[row["region"]]


def assert_near(gain, truth, width):
    """At twice the interval's reach, so that no seed is needed to pass."""
    assert gain.reliable, gain.problems
    assert abs(gain.mean - truth) < gain.high - gain.low < width


@pytest.fixture(scope="module")
def frame():
    """No gift was ever made in the north."""
    frame = offers(3000).query("not (region == 'north' and offer == 'gift')")
    return frame.assign(chance=np.where(frame.region == "north", 1 / 2, 1 / 3))


@pytest.fixture(scope="module")
def log(frame):
    return rl.Log.from_frame(frame, propensity="chance", **OFFER_ROLES)


@pytest.mark.parametrize("method", ["ips", "snips", "doubly_robust"])
def test_rows_in_which_the_policies_act_alike_count_for_nothing(frame, log, method):
    south = frame.query("region == 'south'")
    share, (gift, none) = len(south) / len(frame), (south.profit[south.offer == x] for x in ("gift", "none"))
    gain = rl.estimate_value(
        lambda _: "gift", log, against=lambda row: "gift" if row["region"] == "north" else "none", method=method
    )
    assert gain.reliable and (gain.coverage, gain.differing) == pytest.approx((1, share))
    if method == "doubly_robust":
        assert_near(gain, 1000 * share, 200)
        assert isinstance(gain, rl.Estimate) and gain.is_better and str(gain).endswith("Reliably better.")
    else:
        plain = {"ips": 3 * (gift.sum() - none.sum()) / len(frame), "snips": share * (gift.mean() - none.mean())}
        assert gain.mean == pytest.approx(plain[method])


@pytest.mark.parametrize("policy", [best, "random", lambda _: "car"])
def test_a_policy_gains_exactly_nothing_on_itself(log, policy):
    gain = rl.estimate_value(policy, log, against=policy)
    assert (gain.mean, gain.low, gain.high, gain.differing) == (0, 0, 0, 0) and gain.reliable and not gain.is_better


def test_policies_that_differ_in_one_row_are_at_most_that_row_apart(frame, log):
    highest = frame.spend.nlargest(2).mean()
    gain = rl.estimate_value(best, log, against=lambda row: "none" if row["spend"] > highest else best(row))
    assert gain.differing == 1 / len(frame) and -10 < gain.low < 0 < 1000 / len(frame) < gain.high < 10


def test_what_either_policy_alone_does_outside_the_log_is_doubted(log):
    for new, old, problem in [
        (lambda _: "gift", lambda _: "none", "for the new policy, the log supports"),
        (best, lambda _: "gift", "for the old policy, the log supports"),
        (lambda _: "car", lambda _: "boat", "for the old policy"),
    ]:
        with pytest.warns(UserWarning, match=f"cannot tell which policy is better.*{problem}"):
            gain = rl.estimate_value(new, log, against=old)
        assert not gain.is_better and "NOT RELIABLE" in str(gain)


def test_the_old_policy_may_be_the_logged_one_and_a_loss_is_called_so(frame, log):
    truth = 5000 + 1000 * (frame.region == "north").mean() - frame.profit.mean()
    assert_near(rl.estimate_value(lambda _: "café", log, against="logged"), truth, 150)
    assert str(rl.estimate_value(lambda _: "none", log, against=lambda _: "café")).endswith("Reliably worse.")
    with pytest.raises(TypeError, match="against must be an agent"):
        rl.estimate_value(best, log, against="loged")
    with pytest.raises(TypeError, match="Only against takes more"):
        rl.estimate_value("logged", log, against=best)


def test_longer_episodes_have_a_gain_by_every_method():
    """Investing in all three years earns 3, never doing so 0, and the log 1.5."""
    log = rl.Log.from_frame(investments(2000, years=3).assign(chance=0.5), propensity="chance", **CHAIN_ROLES)
    for method in ("model", "snips", "ips"):
        for old, truth in [(lambda _: 0, 3), ("logged", 1.5)]:
            assert_near(rl.estimate_value(lambda _: 1, log, against=old, method=method), truth, 1.6)
        assert rl.estimate_value(lambda _: 1, log, against=lambda _: 1, method=method).high == 0


def test_a_near_greedy_log_supports_the_actions_at_its_floor():
    random = np.random.default_rng(0)
    x, action = random.random(12_000), random.choice(3, 12_000, p=[0.98, 0.01, 0.01])
    frame = pd.DataFrame({"x": x, "a": action, "r": random.normal(action == 1), "p": np.where(action, 0.01, 0.98)})
    log = rl.Log.from_frame(frame, state="x", action="a", reward="r", propensity="p")
    assert_near(rl.estimate_value(lambda row: int(row["x"] > 0.5), log, against=lambda _: 0), 0.5, 0.5)
    assert_near(rl.estimate_value(lambda row: int(row["x"] > 0.5), log), 0.5, 0.5)


def clicks(seed, chances, rates):
    """A log of 4,000 picks among three items. `rates` are their chances of a click, for each of ten kinds of user."""
    random = np.random.default_rng(seed)
    kinds, shown = random.integers(10, size=4000), random.choice(3, 4000, p=chances)
    rewards = 1.0 * (random.random(4000) < np.broadcast_to(rates, (10, 3))[kinds, shown])
    items = np.float32(10 * np.arange(3) + kinds[:, None])[..., None]
    return rl.Log.from_arrays(items, shown, rewards=rewards, propensities=np.array(chances)[shown])


def passes(logs, old):
    return sum(rl.estimate_value(lambda _: 0, log, against=old, candidates=True).is_better for log in logs)


def test_equal_policies_seldom_pass_and_a_real_gain_does():
    """In the second and the third case the old policy's picks mostly draw no click, and a normal interval passes."""
    even, skewed, lumpy = [1 / 3] * 3, [0.8, 0.18, 0.02], np.array([[0.02, 0, 0.2]] + [[0.02, 0, 0]] * 9)
    assert passes((clicks(seed, even, 0.2) for seed in range(20)), lambda _: 1) <= 2
    assert passes((clicks(seed, skewed, 0.005) for seed in range(20)), lambda _: 2) <= 1
    assert passes((clicks(seed, skewed, lumpy) for seed in range(20)), lambda seen: 1 + (seen[0, 0] == 0)) <= 1
    assert passes((clicks(seed, even, [0.28, 0.2, 0.2]) for seed in range(10)), lambda _: 1) >= 9


@pytest.mark.parametrize("picks", [1, 2])
def test_a_model_of_the_items_narrows_the_interval_and_adds_no_bias(picks):
    random = np.random.default_rng(0)
    taste, items = random.normal(size=(3000, 2)), random.normal(size=(3000, 4, 2))
    shown, liking = random.random((3000, 4)).argsort(axis=1)[:, :picks], np.einsum("nf,nkf->nk", taste, items)
    rewards = np.take_along_axis(liking, shown, axis=1).sum(axis=1) + random.normal(0, 0.3, 3000)
    chances = np.full(3000, 1 / 4 if picks == 1 else 1 / 12)
    log = rl.Log.from_arrays({"taste": taste, "items": items}, shown, rewards=rewards, propensities=chances)
    modelled, plain = (
        rl.estimate_value(lambda x: np.argsort(-x["items"] @ x["taste"])[:picks], log, method=m, candidates="items")
        for m in ("auto", "snips")
    )
    assert modelled.method == "doubly_robust"
    assert_near(modelled, np.sort(liking)[:, -picks:].sum(axis=1).mean(), 0.6 * (plain.high - plain.low))
