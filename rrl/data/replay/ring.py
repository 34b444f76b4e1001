"""The replay that online play fills."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rrl.core import UserError, require
from rrl.core.observations import Observation, map_parts, named_parts
from rrl.data import Frames, Spec
from rrl.data.replay.logged import ReplayBuffer, Slices


class RingBuffer(ReplayBuffer):
    """Each simulator writes round its own lane of rows, and an episode of T steps takes T+1 of them.

    An episode is dropped whole when its first row is overwritten, and is sampled from its first step on.
    Slices are drawn as from logged data.
    """

    def __init__(
        self,
        spec: Spec,
        example: Observation,
        capacity: int,
        lanes: int,
        seq_len: int | None,
        burn_in: int,
        device: torch.device,
    ) -> None:
        """`capacity` counts the rows of all lanes, and the observation `example` gives the types."""
        self.spec, self.seq_len, self.burn_in, self.device = spec, seq_len, burn_in, device
        self.lanes, self.lane_rows = lanes, capacity // lanes

        def rows(like: Tensor) -> Tensor:
            return like.new_empty((lanes * self.lane_rows, *like.shape), device=device)

        try:  # a table gives a lone number an axis, and the spec may come from one
            self.frames = map_parts(rows, spec.tensors(map_parts(np.reshape, example, spec.observation_shape)))
        except RuntimeError as error:
            raise UserError(f"There is no memory for {capacity:,} frames. Lower online.replay_size.") from error
        scores = torch.zeros(spec.actions.size)
        self.actions = rows(spec.choices.pick(scores, torch.argmax) if spec.discrete else scores)
        self.rewards, self.terminated = rows(torch.tensor(0.0)), rows(torch.tensor(False))
        self.written = [0] * lanes  # rows ever
        self.running = [0] * lanes  # the first row of each lane's newest episode
        self._table = np.zeros((1, 2), dtype=np.int64)  # first row and length; the leading entries are in use
        self._entry: dict[int, int] = {}  # by first row

    def begin(self, lane: int, observation: Observation) -> None:
        """Open an episode with its first observation."""
        first = self.running[lane] = self._write(lane, observation)
        if len(self._entry) == len(self._table):
            self._table = np.concatenate([self._table, self._table])
        self._entry[first] = len(self._entry)
        self._table[self._entry[first]] = first, 0

    def add(self, lane: int, action: np.ndarray, reward: float, terminated: bool, successor: Observation) -> None:
        """One step of the lane's episode, in the user's units."""
        length = self._table[self._entry[self.running[lane]], 1]
        require(
            length + 2 <= self.lane_rows,
            f"An episode has outgrown the {self.lane_rows:,} rows that each simulator has in the replay. "
            "Raise online.replay_size, or set env.kwargs.max_episode_steps.",
        )
        row = self._row(lane, self.written[lane] - 1)
        self.actions[row] = torch.as_tensor(self.spec.actions.encode(np.asarray(action)[None])[0])
        self.rewards[row], self.terminated[row] = reward, terminated
        self._write(lane, successor)
        self._table[self._entry[self.running[lane]], 1] += 1

    def ends_with(self, lane: int, observations: Sequence[Observation], rewards: Sequence[float]) -> bool:
        """Whether these T+1 observations and T rewards are the last that the lane was given."""
        rows = [self._row(lane, self.written[lane] - back) for back in range(len(observations), 0, -1)]
        return torch.equal(self.rewards[rows[:-1]].cpu(), torch.tensor(rewards)) and all(
            torch.equal(named_parts(self.frames)[name][row].cpu(), part)
            for row, observation in zip(rows, observations, strict=True)
            for name, part in self._frame(observation).items()
        )

    def draw(self, count: int) -> Slices:
        self.index()
        return super().draw(count)

    def index(self) -> None:
        """Number the windows of the episodes now held."""
        table = self._table[: len(self._entry)]
        self._number(table[:, 1])
        self.episodes = torch.as_tensor(table, device=self.device)

    def state_dict(self) -> dict[str, Any]:
        """Only the rows that were written."""
        used = self._used()
        return {
            "columns": [column[used].cpu() for column in self._columns()],
            "written": self.written,
            "running": self.running,
            "table": torch.tensor(self._table[: len(self._entry)]),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.written, self.running, self._table = state["written"], state["running"], state["table"].numpy()
        self._entry = {first: entry for entry, first in enumerate(self._table[:, 0].tolist())}
        used = self._used()
        for column, stored in zip(self._columns(), state["columns"], strict=True):
            column[used] = stored.to(self.device)

    def _columns(self) -> list[Tensor]:
        return [*named_parts(self.frames).values(), self.actions, self.rewards, self.terminated]

    def _used(self) -> Tensor:
        counts = (min(count, self.lane_rows) for count in self.written)
        return torch.cat([self._row(lane, 0) + torch.arange(count) for lane, count in enumerate(counts)])

    def _frame(self, observation: Observation) -> dict[str, Tensor]:
        stored = named_parts(self.frames)
        parts = named_parts(self.spec.tensors(observation)).items()
        return {name: part.to(stored[name].dtype).reshape(stored[name].shape[1:]) for name, part in parts}

    def _write(self, lane: int, observation: Observation) -> int:
        row = self._row(lane, self.written[lane])
        if row in self._entry:  # the last entry moves into the dropped episode's place
            hole, last = self._entry[row], self._table[len(self._entry) - 1]
            self._table[hole], self._entry[int(last[0])] = last, hole
            del self._entry[row]
        for name, part in self._frame(observation).items():
            named_parts(self.frames)[name][row] = part
        self.actions[row], self.rewards[row], self.terminated[row] = 0, 0, False  # an episode's last row has none
        self.written[lane] += 1
        return row

    def _row(self, lane: int, count: int) -> int:
        return lane * self.lane_rows + count % self.lane_rows

    def _locate(self, episode: Tensor) -> tuple[Tensor, ...]:
        first, length = self.episodes[episode].split(1, dim=1)
        return first, first, length

    def _rows(self, first: Tensor, offsets: Tensor) -> Tensor:
        return first - first % self.lane_rows + (first + offsets) % self.lane_rows


def frame_bytes(frames: Frames) -> int:
    return sum(math.prod(part.shape) * part.element_size() for part in named_parts(frames).values())
