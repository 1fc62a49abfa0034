"""A simulator learnt from a log pays nothing for leaving it."""

import numpy as np
import pandas as pd
import pytest

import tfagents_lite as rl


@pytest.fixture(scope="module")
def gail():
    """A dose follows the level closely, and the more of it the better, as far as the log shows."""
    random = np.random.default_rng(0)
    level = random.uniform(-1, 1, 3000)
    dose = level + random.normal(0, 0.1, 3000)
    frame = pd.DataFrame({"who": np.arange(3000) // 6, "level": level, "dose": dose, "gain": 100 + dose})
    agent = rl.GAIL(
        demonstrations=rl.Log.from_frame(frame, state="level", action="dose", reward="gain", episode="who"),
        seed=0,
        hidden_units=(8,),
        rollout_steps=2,
        discriminator_epochs=1,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tfagents_lite.log_models.ensemble.ROUNDS", 10)
        patch.setattr("tfagents_lite.log_models.early_stopping.MOST_ROUNDS", 4)
        agent.fit(steps=1, num_envs=2, verbose=0)
        yield agent


def test_it_learns_the_logs_rewards_and_a_policy_like_the_logs_does_not_stray(gail):
    result = gail.evaluate(gail.simulator(), 50, seed=0)
    assert result.strayed < 0.05 and result.mean == pytest.approx(600, abs=1.5)


def test_straying_is_reported_and_earns_less_than_the_log_unless_caution_is_off(gail):
    def greedy(observation):
        return np.float32([1.1])

    with pytest.warns(UserWarning, match="outside the simulator's log"):
        cautious, plain = (rl.evaluate(greedy, gail.simulator(cautious=x), 20, seed=0) for x in (True, False))
    assert cautious.strayed > 0.7 and cautious.mean < 595 and plain.mean > 603
