"""PettingZoo games: their transitions against a plain loop, and self-play."""

import catalog
import numpy as np
import pettingzoo
import pytest
import tensorflow as tf
from cli_runs import cli
from gymnasium.spaces import Discrete
from pettingzoo.utils import conversions
from probes import Masked
from scripted import quick_agent
from scripted_games import Bequest, Clearing, Crowd, Fold, NeverAccumulating, NeverRestarting, Turns

import tfagents_lite as rl
from tfagents_lite.acting import self_play
from tfagents_lite.learning.trainer import Trainer

TIC_TAC_TOE = "classic/tictactoe-v3"


def transitions(monkeypatch, game, steps, **arguments):
    """The distinct (player, move, reward, next move, terminated) that reach the learner, and the rollouts."""
    rollouts = []
    monkeypatch.setattr(Trainer, "learn", lambda _, x: rollouts.append(tf.nest.map_structure(np.asarray, x.trajectory)))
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


@pytest.mark.parametrize("game", [Clearing, NeverAccumulating, NeverRestarting])
def test_each_way_of_keeping_rewards_pays_the_same(game):
    assert rl.evaluate("random", game, 3, seed=1).returns.tolist() == [210, 216, 108]


@pytest.mark.parametrize("game", [Turns, Clearing])
def test_a_game_of_cycles_pays_each_cycle_in_its_own_step(game, monkeypatch):
    cycles = {"metadata": {"is_parallelizable": True}, "order": "abc", "leaves_after": dict.fromkeys("abc", 6)}
    found, *_ = transitions(monkeypatch, type("Cycles", (game,), cycles), 32)
    assert found == {(x, move, 30 * (move + 2) + 3 * x, move + 3, move == 3) for x in range(3) for move in (0, 3)}


def test_a_game_that_ends_before_our_turn_counts():
    folded = rl.evaluate(lambda _: 0, Fold, 4, opponent=lambda _: 0)
    assert folded.returns.tolist() == [-1, 1] * 2 and folded.lengths.tolist() == [1, 0] * 2
    assert rl.evaluate("random", Fold, 2000, seed=0).mean == pytest.approx(0, abs=0.1)
    logs = quick_agent(learning_rate=1e-9).fit(Fold, 2560, num_envs=128, epochs=5, verbose=0).history
    assert np.mean(logs["episode_return"]) == pytest.approx(0, abs=0.17)


def test_a_player_who_has_left_is_paid_and_learns_from_it():
    assert rl.evaluate(lambda _: 1, Bequest, 3).returns.tolist() == [10] * 3
    assert rl.evaluate(lambda _: 1, Bequest, 2, opponent=lambda _: 1).returns.tolist() == [10] * 2
    agent = quick_agent(hidden_units=(16,), learning_rate=0.05)
    logs = agent.fit(Bequest, 4096, num_envs=64, verbose=0).history
    assert agent.estimates([1, 0])["probabilities"][1] > 0.9 and logs["episode_return"][-1] > 9


def test_a_game_of_turns_that_was_made_parallel_is_played_in_turns():
    def make():
        return conversions.turn_based_aec_to_parallel(pettingzoo.make("aec", TIC_TAC_TOE))

    assert "self_play_return" in quick_agent().fit(make, 32, num_envs=2, verbose=0).history
    converted, plain = (rl.evaluate("random", game, 20, seed=0).returns.tolist() for game in (make, TIC_TAC_TOE))
    assert converted == plain


def test_a_mask_that_allows_nothing_is_refused_with_the_remedy():
    with pytest.raises(ValueError, match=r"allows no action.*terminated=True"):
        quick_agent(action_mask=True).fit(lambda: Masked(legal=0))


def test_pettingzoos_ids_name_games_everywhere(capsys):
    assert quick_agent().fit("classic/rps_v2", 16, num_envs=2, verbose=2).history["env_steps"] == [16]
    assert "2 players" in capsys.readouterr().out
    assert cli("compare", "random", TIC_TAC_TOE, "--seeds", 1, "--episodes", 2) == 0
    with pytest.raises(ValueError, match="no env 'classic/noughts-v3'"):
        rl.evaluate("random", "classic/noughts-v3")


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
    logs = agent.fit(TIC_TAC_TOE, 20_000, epochs=5, verbose=0).history
    assert agent.settings.action_mask and logs["episode_return"][-1] > 0.4 > logs["episode_return"][0] - 0.2
    assert 8 <= len(agent._loop.source._league.archive) <= 16 and "self_play_return" in logs
    returns = agent.evaluate(TIC_TAC_TOE, 200, seed=0).returns
    assert returns[::2].mean() > 0.7 and returns[1::2].mean() > 0.3
    with pytest.raises(ValueError, match="opponent gave 0, which the action mask forbids"):
        agent.evaluate(TIC_TAC_TOE, 4, opponent=lambda _: 0)
    agent.save(tmp_path / "agent.keras")
    loaded = rl.load(tmp_path / "agent.keras")
    loaded.fit(TIC_TAC_TOE, 1, verbose=0)
    board = {"observation": np.zeros((3, 3, 2), np.int8), "action_mask": np.int8(np.arange(9) == 7)}
    serve = tf.saved_model.load(loaded.export(tmp_path / "model")).signatures["serving_default"]
    specs, given = serve.structured_input_signature[1], board | {f"observation_{k}": x for k, x in board.items()}
    assert (
        serve(**{k: tf.cast(given[k][None], x.dtype) for k, x in specs.items()})["action"] == loaded.predict(board) == 7
    )
