"""Tabular QUOTA in its paper's setting, as a plain loop that shares no code with the library."""

import random

LEVELS, STEP_SIZE, EPSILON = (1 / 6, 3 / 6, 5 / 6), 0.1, 0.1


def steps_to_solve(chain, seed, cap):
    """The steps until advancing has the higher mean value in every state, looked at after each episode."""
    generator, steps = random.Random(seed), 0
    quantiles = [[[0.0] * 3 for _ in range(2)] for _ in range(chain.size)]
    option_values = [[0.0] * 3 for _ in range(chain.size)]

    def choose(scores):
        explores, best = generator.random() < EPSILON, max(scores)
        return generator.choice([index for index, score in enumerate(scores) if explores or score == best])

    while steps < cap:
        option = choose(option_values[0])
        for state in range(chain.size):
            advances = choose([action[option] for action in quantiles[state]])
            arrives, steps = advances and state == chain.size - 1, steps + 1
            reward = generator.gauss(*(chain.advance if advances else chain.quit)) + 10 * arrives
            goes_on = advances and not arrives
            targets = [reward + x for x in (max(quantiles[state + 1], key=sum) if goes_on else [0.0] * 3)]
            learnt = quantiles[state][advances]
            for index, level in enumerate(LEVELS):
                errors = [max(-1, min(1, target - learnt[index])) for target in targets]
                learnt[index] += STEP_SIZE * sum(abs(level - (error < 0)) * error for error in errors) / 3
            later = option_values[state + 1][option] if goes_on else 0.0
            option_values[state][option] += STEP_SIZE * (reward + later - option_values[state][option])
            if not goes_on:
                break
        if all(sum(advance) > sum(quit) for quit, advance in quantiles):
            return steps
    return float("inf")
