"""Default IQL, CQL and TD3 on generated logs. None may score over 5% worse than the policy that made the log."""

import dataclasses

from gymnasium.spaces import Box
from harness import Case, main
from logged_tasks import LOGS, Greenhouse, Leads, follow_up, tend

import tfagents_lite as rl


def learn(kind, task):
    def run(seed):
        agent = kind(seed=seed)
        agent.fit(task.log(seed), verbose=0)
        return {"score": task.score_of(agent)}

    return run


def cases():
    for name, task in LOGS.items():
        logged = task.score_of_behaviour()
        target = logged - 0.05 * abs(logged)
        yield Case(name, "the logging policy", lambda _, score=logged: {"score": score}, seeds=1)
        if rule := {Greenhouse: tend, Leads: follow_up}.get(
            task.env
        ):  # Its reward comes late, and the target is higher.
            good = dataclasses.replace(task, rule=rule, random_share=0).score_of_behaviour()
            yield Case(name, "the good rule", lambda _, score=good: {"score": score}, seeds=1)
            target = 0.9 * good
        for kind in (rl.IQL, rl.CQL, rl.TD3)[: 3 if isinstance(task.env().action_space, Box) else 2]:
            yield Case(name, kind.__name__, learn(kind, task), passes_at=target, seeds=3)


if __name__ == "__main__":
    main("offline", list(cases()))
