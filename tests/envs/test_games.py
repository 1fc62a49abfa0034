"""PettingZoo games: their transitions against a plain loop, and self-play."""

import catalog
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Discrete
from pettingzoo.classic import tictactoe_v3
from scripted_games import Crowd, Turns

import tfagents_lite as rl
from tfagents_lite.learning.training import Training
from tfagents_lite.runners import self_play


def transitions(monkeypatch, game, steps, **arguments):
    """The distinct (player, move, reward, next move, terminated) that reach the learner, and the rollouts."""
    rollouts = []
    monkeypatch.setattr(
        Training, "learn", lambda _, x: rollouts.append(tf.nest.map_structure(np.asarray, x.trajectory))
    )
    agent, found = catalog.fitted("PPO", game, steps, **arguments), set()
    for rows in rollouts:
        assert (rows.observation[..., 0] == rows.next_observation[..., 0]).all()
        goes_on = ~rows.ended[:-1]
        np.testing.assert_array_equal(rows.next_observation[:-1][goes_on], rows.observation[1:][goes_on])
        parts = [*rows.observation.T, rows.reward.T, rows.next_observation.T[1], rows.terminated.T]
        found |= set(zip(*(part.ravel().tolist() for part in parts), strict=True))
    return found, rollouts, agent


def test_a_step_runs_from_turn_to_turn_and_earns_all_that_comes_between(monkeypatch):
    expected = set()
    for number, player in enumerate("abc"):
        turns = [move for move, mover in enumerate(Turns.order) if mover == player]
        for turn, following in zip(turns, [*turns[1:], Turns.leaves_after[player]], strict=True):
            first = 0 if turn == turns[0] else turn
            reward = sum(10 * move + number for move in range(first + 1, following + 1))
            expected.add((number, turn, reward, following, turn == turns[-1]))
    found, _, agent = transitions(monkeypatch, Turns, 32)
    assert found == expected
    assert agent.evaluate(Turns, 4, seed=0).returns.tolist() == [210, 216, 108, 210]


def test_players_who_leave_join_or_never_come_give_only_their_real_steps(monkeypatch):
    present = {0: range(4), 1: range(2), 2: range(1, 4)}
    expected = {(x, t, 10 * (t + 1) + x, t + 1, (x, t) == (1, 1)) for x, moves in present.items() for t in moves}
    found, rollouts, agent = transitions(monkeypatch, Crowd, 128, memory="gru", memory_units=2)
    assert found == expected
    for rows in rollouts:
        assert rows.ended[rows.next_observation[..., 1] == 4].all()
        is_first = rows.observation[..., 1] == (rows.observation[..., 0] == 2)
        assert rows.inputs.state.any() and not rows.inputs.state[is_first].any()
        assert ((np.diff(rows.inputs.elapsed, axis=0) == 1) == ~rows.ended[:-1]).all()
    result = agent.evaluate(Crowd, 3, info_metrics="move")
    assert result.returns.tolist() == [(100 + 32 + 96) / 3] * 3 and result.info["move"] == pytest.approx([10 / 3] * 3)
    assert rl.evaluate("random", Crowd(), 3, seed=0, opponent=agent).returns.tolist() == [100, 32, 96]


@pytest.mark.parametrize(("name", "game"), [("DQN", Crowd), catalog.swept("Rainbow", "Rainbow", Turns)])
def test_replay_agents_play_compiled(name, game):
    assert int(catalog.fitted(name, game, 128, run_eagerly=False).optimizer.iterations)


def test_players_with_other_spaces_are_refused_by_name():
    lopsided = type("Lopsided", (Turns,), {"action_space": lambda _, player: Discrete(2 + (player == "c"))})
    with pytest.raises(ValueError, match=r"Player 'c'.*Discrete\(3\).*pad_action_space"):
        rl.PPO().fit(lopsided)
    with pytest.raises(ValueError, match="opponent is for a PettingZoo game"):
        rl.evaluate("random", "CartPole-v1", opponent="random")


@pytest.mark.exhaustive
def test_self_play_learns_tic_tac_toe_in_both_seats_and_resumes_and_exports(tmp_path, monkeypatch):
    monkeypatch.setattr(self_play, "_FIRST_SPACING", 64)
    agent = rl.PPO(seed=0)
    logs = agent.fit(tictactoe_v3.env, 20_000, epochs=5, verbose=0).history
    assert agent.settings.action_mask and logs["episode_return"][-1] > 0.4 > logs["episode_return"][0] - 0.2
    assert 8 <= len(agent._state.training.league.archive) <= 16 and "self_play_return" in logs
    returns = agent.evaluate(tictactoe_v3.env, 200, seed=0).returns
    assert returns[::2].mean() > 0.7 and returns[1::2].mean() > 0.3
    with pytest.raises(ValueError, match="opponent gave 0, which the action mask forbids"):
        agent.evaluate(tictactoe_v3.env, 4, opponent=lambda _: 0)
    agent.save(tmp_path / "agent.keras")
    loaded = rl.load(tmp_path / "agent.keras")
    loaded.fit(tictactoe_v3.env, 1, verbose=0)
    board = {"observation": np.zeros((3, 3, 2), np.int8), "action_mask": np.int8(np.arange(9) == 7)}
    serve = tf.saved_model.load(loaded.export(tmp_path / "model")).signatures["serving_default"]
    specs, given = serve.structured_input_signature[1], board | {f"observation_{k}": x for k, x in board.items()}
    assert (
        serve(**{k: tf.cast(given[k][None], x.dtype) for k, x in specs.items()})["action"] == loaded.predict(board) == 7
    )
