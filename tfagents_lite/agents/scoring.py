"""`evaluate`, for agents and for the rules that they must beat."""

from contextlib import closing
from typing import Any

from tfagents_lite import checks, limits
from tfagents_lite.envs import info_metrics as metrics
from tfagents_lite.envs.running_statistics import refuse_scaled_rewards
from tfagents_lite.logs.env_columns import in_columns
from tfagents_lite.runners import evaluation
from tfagents_lite.runners.players import as_player, inference_of


def evaluate(
    policy: Any,
    env: Any,
    episodes: int = 10,
    *,
    seed: int | None = None,
    deterministic: bool = True,
    max_steps: int | None = None,
    info_metrics: Any = None,
    opponent: Any = None,
) -> evaluation.Evaluation:
    """Plays whole episodes and returns their raw scores. The same seed gives every policy the same episodes.

    Args:
        policy: an agent, "random", or a function from an observation to an action.
        env: as for `fit`. An id always means Gymnasium's own env here, never its in-graph twin.
        episodes: how many to play.
        seed: chooses the episodes. Another seed gives other ones.
        deterministic: whether an agent acts greedily.
        max_steps: an episode is cut here, with a warning. By default that is after 27,000 steps, or the env's own time
            limit if that is longer.
        info_metrics: keys of the env's info, or a dict from each to "last", "sum", "mean" or "max".
        opponent: in a game, who takes the other seats: "random", an agent or a function. The policy takes each seat
            in turn. By default a turn-based game is against "random", and in a parallel one it takes all seats.
    """
    inference = inference_of(policy, "evaluate")
    networks = inference.policy if inference else None
    episodes = limits.episodes("episodes", episodes)
    max_steps = checks.optional(checks.integer())("max_steps", max_steps)
    seed, deterministic = checks.optional(checks.integer(0))("seed", seed), checks.flag("deterministic", deterministic)
    env = in_columns(env, inference.columns) if inference else env
    # A function may remember its last step, so it plays one episode at a time.
    has_rule = any(callable(x) and not inference_of(x, "evaluate") for x in (policy, opponent))
    count = 1 if has_rule else min(episodes, 10)
    with closing(evaluation.open_envs(networks, env, count, metrics.check(info_metrics), opponent)) as envs:
        refuse_scaled_rewards(envs.layers(), "The env")
        player = as_player(policy, envs.env_spaces, "policy", deterministic)
        return evaluation.evaluate(player, envs, episodes, seed, max_steps)
