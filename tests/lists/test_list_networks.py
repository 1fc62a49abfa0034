"""The maths of lists against plain loops, and what the networks must not depend on."""

import functools
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiDiscrete, Sequence
from hypothesis import given
from hypothesis import strategies as st
from internals import build, learner_of
from list_envs import History, Queue, Shelf

import tfagents_lite as rl
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.items import Segments
from tfagents_lite.core.picks import Picks, draw

PAIR = Box(-3, 3, (2,))
LISTS = {
    "sequence": Sequence(PAIR, stack=True),
    "rows": Box(-3, 3, (40, 2)),
    "graph": Graph(PAIR, Box(-3, 3, (1,))),
}
SEEDS = st.integers(0, 2**31)


@functools.cache
def untrained(kind, form, picks=1):
    """With large random weights, so that every input shows in its answers."""
    observation = Dict(items=LISTS[form], bag=LISTS["sequence"], history=LISTS["sequence"], clock=PAIR)
    agent = getattr(rl, kind)(seed=0, candidates="items", sets=["bag"], action_mask=True, item_units=(16, 16))
    build(agent, EnvSpaces(observation, Discrete(40) if picks == 1 else MultiDiscrete([40] * picks)))
    generator = np.random.default_rng(0)
    for weight in agent.policy.trainable_weights:
        weight.assign_add(0.1 * generator.standard_normal(weight.shape, np.float32))
    return agent


def example(form, generator, length):
    def pairs(count):
        return generator.standard_normal((count, 2), np.float32)

    items, mask = pairs(length), generator.permutation((np.arange(length) < 3) | (generator.random(length) < 0.5))
    if form == "graph":
        edges = generator.integers(2 * length)
        items = GraphInstance(items, pairs(edges)[:, :1], generator.integers(length, size=(edges, 2)))
    return {"items": items, "bag": pairs(generator.integers(5)), "history": pairs(4), "clock": pairs(1)[0]}, mask


def scores_of(estimates):
    return estimates["q_values"] if "q_values" in estimates else estimates["probabilities"]


CASES = [("PPO", "sequence", 3), ("DQN", "rows", 1), ("QRDQN", "graph", 1)]


@pytest.mark.parametrize(("kind", "form", "picks"), CASES)
@given(seed=SEEDS, length=st.integers(3, 40))
def test_shuffling_changes_nothing_but_the_index(kind, form, picks, seed, length):
    agent, generator = untrained(kind, form, picks), np.random.default_rng(seed)
    (seen, mask), order = example(form, generator, length), generator.permutation(length)
    if form == "graph":
        nodes, edges, links = seen["items"]
        edge_order = generator.permutation(len(links))
        items = GraphInstance(nodes[order], edges[edge_order], np.argsort(order)[links[edge_order]])
    else:
        items = seen["items"][order]
    shuffled = seen | {"items": items, "bag": generator.permutation(seen["bag"])}

    before, after = agent.estimates(seen, action_mask=mask), agent.estimates(shuffled, action_mask=mask[order])
    assert np.ptp(scores_of(before)[mask]) > 1e-4
    np.testing.assert_allclose(scores_of(after), scores_of(before)[order], rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(after["value"], before["value"], rtol=1e-3, atol=1e-3)
    action = agent.predict(seen, action_mask=mask)
    assert mask[action].all()
    np.testing.assert_array_equal(order[agent.predict(shuffled, action_mask=mask[order])], action)


@pytest.mark.parametrize(("kind", "form", "picks"), CASES)
@given(seed=SEEDS, lengths=st.lists(st.integers(3, 40), min_size=2, max_size=4))
def test_longer_lists_in_the_batch_change_nothing(kind, form, picks, seed, lengths):
    agent, generator = untrained(kind, form, picks), np.random.default_rng(seed)
    observations, masks = zip(*(example(form, generator, length) for length in lengths), strict=True)
    batch = {key: [seen[key] for seen in observations] for key in observations[0]}
    together, actions = agent.estimates(batch, action_mask=masks), agent.predict(batch, action_mask=masks)
    for row, (seen, mask) in enumerate(zip(observations, masks, strict=True)):
        alone = agent.estimates(seen, action_mask=mask)
        np.testing.assert_allclose(scores_of(together)[row, : len(mask)], scores_of(alone), rtol=1e-3, atol=1e-3)
        np.testing.assert_allclose(together["value"][row], alone["value"], rtol=1e-3, atol=1e-3)
        assert (scores_of(together)[row, len(mask) :] <= 0).all()
        np.testing.assert_array_equal(actions[row], agent.predict(seen, action_mask=mask))


def test_a_score_depends_on_all_else_that_is_seen():
    agent, (seen, mask) = untrained("PPO", "sequence", 3), example("sequence", np.random.default_rng(1), 6)
    first, second = np.flatnonzero(mask)[:2]
    others = np.ones(6, bool)
    others[[first, second]] = False

    def odds(**changed):
        probabilities = agent.estimates(seen | changed, action_mask=mask)["probabilities"]
        return np.log(probabilities[first] / probabilities[second])

    changes = [
        {"items": seen["items"] + np.float32(others)[:, None]},
        {"bag": np.ones((2, 2))},
        {"history": seen["history"][::-1]},
        {"clock": seen["clock"] + 1},
    ]
    for changed in changes:
        assert abs(odds(**changed) - odds()) > 1e-3, changed


def test_the_value_sees_any_length():
    agent, (seen, _) = untrained("DQN", "rows"), example("rows", np.random.default_rng(0), 3)
    values = [agent.estimates(seen | {"items": np.ones((length, 2))})["value"] for length in (50, 500, 5000)]
    assert np.abs(np.diff(values)).min() > 1e-3


@given(seed=SEEDS, lengths=st.lists(st.integers(0, 4), min_size=1, max_size=5))
def test_segments_against_loops(seed, lengths):
    rows = np.random.default_rng(seed).standard_normal((sum(lengths), 2), np.float32)
    segments, each = Segments.of(tf.constant(lengths)), np.split(rows, np.cumsum(lengths)[:-1])
    padded = np.array([np.pad(x, [(0, 6 - len(x)), (0, 0)]) for x in each])
    np.testing.assert_array_equal(segments.pad(tf.constant(rows), 6), padded)
    np.testing.assert_array_equal(segments.max(rows), [x.max(axis=0) if len(x) else [0, 0] for x in each])
    np.testing.assert_allclose(segments.mean(tf.constant(rows)), [x.sum(0) / max(len(x), 1) for x in each], atol=1e-6)
    np.testing.assert_array_equal(segments.at(rows, tf.constant([[0, 3]] * len(lengths))), padded[:, [0, 3]])


def test_a_slate_has_the_product_of_its_picks_probabilities():
    logits, legal, draws = np.float32([0.3, -1, 2, 0.5, 1]), np.array([True, True, False, True, True]), 40_000
    env_spaces = EnvSpaces(LISTS["sequence"], MultiDiscrete([5] * 3), candidates=())

    def picks(count):
        # Each pick lowers the score of the next place, so a turn depends on more than the mask.
        def logits_after(earlier):
            return sum((-tf.one_hot(x + 1, 5) for x in earlier), tf.tile([logits], [count, 1]))

        return Picks(env_spaces, logits_after, tf.constant(np.tile(legal, (count, 3, 1))))

    slates, expected = list(itertools.permutations(np.flatnonzero(legal).tolist(), 3)), []
    for slate in slates:
        chance = 1.0
        for turn, place in enumerate(slate):
            left = [x for x in np.flatnonzero(legal) if x not in slate[:turn]]
            weights = {x: np.exp(logits[x] - (x - 1 in slate[:turn])) for x in left}
            chance *= weights[place] / sum(weights.values())
        expected.append(chance)
    np.testing.assert_allclose(np.exp(picks(len(slates)).log_prob(tf.constant(slates))), expected, rtol=1e-5)

    drawn = picks(draws).choose(np.random.default_rng(0).random((draws, 3), np.float32)).numpy()
    counts = np.array([(drawn == slate).all(axis=1).sum() for slate in slates])
    assert counts.sum() == draws
    np.testing.assert_allclose(counts / draws, expected, atol=0.007)


def test_the_ends_of_the_noise_draw_nothing_impossible():
    probabilities = tf.constant([[0, 0.1, 0.2, 0.7, 0]] * 2)
    assert draw(probabilities, tf.constant([0, 1 - 2**-24])).numpy().tolist() == [1, 3]


def test_the_items_share_statistics_that_count_only_them():
    class Watched(Queue):
        acted_on = []

        def step(self, place):
            self.acted_on.append(self.jobs)
            return super().step(place)

    agent = rl.A2C(seed=0, candidates="jobs", run_eagerly=True, rollout_size=16)
    agent.fit(Watched(), 16, epochs=1, verbose=0)
    (moments,), jobs = agent.policy.trunk.lists[0].trunk.preprocessor.moments, np.concatenate(Watched.acted_on)
    assert moments.count.numpy() == len(jobs)
    np.testing.assert_allclose(moments.mean.numpy(), jobs.mean(axis=0), rtol=1e-5)


def test_an_encoder_embeds_the_real_items():
    class Words(Queue):
        observation_space = Dict(jobs=Sequence(Box(0, 10, (2,), np.int32), stack=True), clock=PAIR)

        def reset(self, **options):
            return {"jobs": np.int32(super().reset(**options)[0]["jobs"]), "clock": np.zeros(2)}, {}

        def step(self, place):
            seen, *outcome = super().step(place)
            return {"jobs": np.int32(seen["jobs"]), "clock": np.zeros(2)}, *outcome

    encoder = keras.Sequential([keras.Input((2,), dtype="int32"), keras.layers.Embedding(11, 3)])
    before, brief = encoder.get_weights()[0], {"run_eagerly": True, "rollout_size": 16}
    with pytest.raises(ValueError, match="needs ids"):
        rl.A2C(candidates="jobs", encoder=keras.models.clone_model(encoder), **brief).fit(Words(), 16, verbose=0)
    rl.A2C(seed=0, candidates="jobs", encoder=encoder, raw_inputs=["jobs"], **brief).fit(Words(), 32, verbose=0)
    has_moved = (encoder.get_weights()[0] != before).any(axis=1)
    assert has_moved[1:10].all()
    assert not has_moved[0]  # Padding would be word 0.


def test_a_batch_with_no_items_leaves_batch_statistics_alone():
    class Idle(History):
        def reset(self, **options):
            super().reset(**options)
            self.seen = {"events": ()}
            return self.seen, {}

    event = {"kind": keras.Input((3,), name="kind"), "size": keras.Input((1,), name="size")}
    norm = keras.layers.BatchNormalization()
    encoder = keras.Model(event, norm(keras.layers.Concatenate()(list(event.values()))))
    agent = rl.DQN(seed=0, encoder=encoder, item_units=(4,), warmup_steps=8)
    agent.fit(Idle, 32, verbose=0)
    assert norm.moving_variance.numpy().tolist() == [1] * 4
    agent.fit(History, 32, verbose=0)
    assert (norm.moving_variance.numpy() < 1).all()


def test_a_head_that_is_not_duelling_trains():
    agent = rl.DQN(seed=0, candidates="jobs", dueling=False, item_units=(4,), warmup_steps=4, run_eagerly=True)
    agent.fit(Queue(), 8, epochs=1, verbose=0)
    assert agent.optimizer.iterations > 0


def test_a_stream_unpacks_lists():
    class Waiting(rl.RewardStream):
        def setup(self, env_spaces):
            self.space = env_spaces.observation["jobs"]

        def rewards(self, trajectory):
            jobs = rl.unpack_lists(self.space, rl.fold_batch(trajectory.observation["jobs"]))
            seen.append((jobs.lengths.numpy().tolist(), jobs.values.shape))
            return tf.zeros_like(trajectory.reward)

    seen = []
    agent = rl.A2C(candidates="jobs", intrinsic=Waiting(), run_eagerly=True, rollout_steps=4)
    agent.fit(Queue(3), 4, epochs=1, verbose=0)
    assert seen == [([3, 2, 1, 3], (9, 2))]


def test_one_program_serves_every_length():
    class Growing(Queue):
        def reset(self, **options):
            self.count = min(3 * self.count, 500)
            return super().reset(**options)

        def step(self, place):
            return *super().step(place)[:2], True, False, {}

    class Counted(rl.A2C.learner):
        def loss(self, batch):
            traces.append(1)
            return super().loss(batch)

    traces, env = [], Growing(1)
    agent = type("Agent", (rl.A2C,), {"learner": Counted})(candidates="jobs", rollout_steps=1)
    agent.fit(env, 8, verbose=0)
    assert env.count == 500
    assert len(traces) == 1
    assert learner_of(agent).policy.noise_size == 1


def test_lists_that_cannot_fit_are_refused(monkeypatch):
    monkeypatch.setattr("tfagents_lite.compiling.devices.free_bytes", lambda *_: 40e6)
    with pytest.raises(ValueError, match=r"lists in an update need \d+ MB .* 40 MB is free: lower batch_size"):
        rl.PPO(candidates="jobs", rollout_size=32).fit(Queue(400), 32, verbose=0)
    with pytest.raises(ValueError, match=r"lists in a rollout need .* lower rollout_size"):
        rl.PPO(candidates="jobs", rollout_size=128, run_eagerly=True).fit(Queue(400), 128, verbose=0)


def test_a_batch_has_a_limit():
    seen = example("rows", np.random.default_rng(0), 3)[0] | {"items": np.zeros((100_000, 2), np.float32)}
    with pytest.raises(ValueError, match="1,100,000 items in this batch"):
        untrained("DQN", "rows").estimates({key: [value] * 11 for key, value in seen.items()})


@pytest.mark.parametrize(
    ("kind", "options", "env", "message"),
    [
        ("DQN", {}, Shelf(picks=2), "a slate is more than its items: use PPO"),
        ("SAC", {}, Shelf(), "SAC cannot take candidates"),
        ("PPO", {"memory": "lstm", "previous_action_reward": True}, Shelf(), "previous_action_reward"),
        ("PPO", {"auxiliary": [rl.PixelControl()]}, Shelf(), "cannot go with candidates"),
        ("IQL", {"action_modes": 2}, Shelf(), "action_modes has no use"),
        ("PPO", {}, Shelf(mask="observation"), "pass action_mask=True"),
        ("PPO", {"item_units": ()}, Shelf(), "item_units"),
    ],
)
def test_what_cannot_go_with_candidates_is_refused(kind, options, env, message):
    with pytest.raises(ValueError, match=message):
        getattr(rl, kind)(candidates="items", **options).fit(env, 8, verbose=0)


def test_an_action_with_no_row_is_refused():
    env = Shelf(4, form="rows")
    env.action_space = Discrete(5)
    with pytest.raises(ValueError, match=r"has 4 rows.* such as waiting"):
        rl.PPO(candidates="items").fit(env, 8, verbose=0)
