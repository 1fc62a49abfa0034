"""Writes journals with no agent, and reads their cells. It imports no TensorFlow, so other processes start quickly."""

import sqlite3
from contextlib import closing

import numpy as np
from gymnasium.spaces import Box, Discrete

import tfagents_lite as rl
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.journal.form import Form

NUMBER, CHOICE = Box(0, 1e6, (1,)), Discrete(2)


class Writer:
    """Acts as a `Client` would, but with the action that it is told."""

    def __init__(self, path, env_spaces=None, columns=None, masked=False):
        self.journal = rl.Journal(path)
        env_spaces = columns.env_spaces if columns else env_spaces or EnvSpaces(NUMBER, CHOICE)
        self.form = Form(env_spaces, columns, masked, self.journal.catalogue)
        self.form_id, self.observe = self.journal.register(self.form), self.journal.observe

    def act(self, observation, ticket=None, episode=None, action=0, action_mask=None, propensity=0.5):
        names, request = self.journal.names(ticket, episode), self.form.read(observation, action_mask, None)
        packed = self.form.pack_action(np.array([action]), request.offers)
        decision = {"model": "test", "version": 1, "form": self.form_id, "propensity": propensity, "internals": None}
        self.journal.decide(names, request, action=packed, **decision)
        return self.journal.earlier(names, observation, action_mask, None).action, names.ticket

    def play(self, rewards):
        """Decision i sees i, and has the ticket i. None leaves it pending."""
        for number, reward in enumerate(rewards):
            self.act([number], number)
            if reward is not None:
                self.observe(number, reward, terminated=True)
        return self


def cells(path, sql, *values):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(sql, values).fetchall()
