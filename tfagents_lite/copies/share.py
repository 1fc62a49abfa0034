"""The envs that one of `fit`'s other processes steps."""

import pickle
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

from tfagents_lite import spaces
from tfagents_lite.copies.parcel import Copy, Parcel, Records
from tfagents_lite.reading.protocol import Protocol, Source
from tfagents_lite.reading.reader import find_mask


class Share:
    """Each result is pickled at once, since an env may reuse its arrays. Of an info, only `keys` keep their values."""

    def __init__(self) -> None:
        self._envs: dict[int, Any] = {}
        self._source, self._trial = Source(), ExitStack()
        self._protocol = Protocol(self._source)

    def unpack(self, parcel: Parcel, keys: Collection[str], masked: bool) -> None:
        self._copy, self._keys, self._masked = Copy(parcel), keys, masked

    def seed(self, seed: int | None) -> None:
        """Of the generators outside the envs. With None they are as in the script's own replay."""
        self._source.step = 0
        if seed is None:
            self._trial.enter_context(self._copy.variables().seeded_alike())
        else:
            self._trial.close()
            self._copy.variables().seed(seed)

    def make(self, index: int) -> tuple[Any, Any]:
        env = self._envs[index] = self._copy.env()
        return env.observation_space, env.action_space

    def reset(self, seed: int | None) -> dict[int, list[bytes]]:
        return {index: [self._reset(index, None if seed is None else seed + index)] for index in self._envs}

    def step(self, actions: dict[int, Any], hold_after_end: bool) -> dict[int, list[bytes]]:
        """For each env the result of its step, and of the reset that follows an ending."""
        self._source.step += 1
        results = {}
        for index, action in actions.items():
            result = self._protocol.step(self._envs[index].step, action, index)
            results[index] = [self._packed(index, result)]
            if (result[2] or result[3]) and not hold_after_end:
                results[index].append(self._reset(index, None))
        return results

    def call(self, name: str, arguments: tuple[Any, ...]) -> Any:
        return self._envs[min(self._envs)].get_wrapper_attr(name)(*arguments)

    def changes(self) -> Records:
        return self._copy.changes()

    def close_one(self, index: int) -> None:
        if index in self._envs:
            self._envs.pop(index).close()

    def close(self) -> None:
        with ExitStack() as closing:
            for index in self._envs:
                closing.callback(self.close_one, index)

    def _reset(self, index: int, seed: int | None) -> bytes:
        return self._packed(index, self._protocol.reset(self._envs[index].reset, index, seed=seed))

    def _packed(self, index: int, result: tuple[Any, ...]) -> bytes:
        *values, info = result
        kept = {key: value if key in self._keys else None for key, value in info.items()}
        if self._masked:
            kept[spaces.MASK_KEY] = find_mask(self._envs[index], info)
        return pickle.dumps((*values, kept))
