"""The replay buffer for online training."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rrl.core import UserError
from rrl.core.observations import Observation, map_parts, named_parts
from rrl.data import Frames, Spec
from rrl.data.replay.logged import ReplayBuffer, Slices


class RingBuffer(ReplayBuffer):
    """Each simulator has its own circular range of rows, and an episode of T steps takes T+1 of them.

    `num_envs` is the number of simulators, and `env` is the index of one. An episode can be sampled as soon as it has
    one step, in the same way as offline data. It is dropped entirely when its first row is overwritten.
    """

    def __init__(
        self,
        spec: Spec,
        example: Observation,
        capacity: int,
        num_envs: int,
        seq_len: int | None,
        burn_in: int,
        device: torch.device,
    ) -> None:
        """`capacity` counts the rows of all simulators together. The observation `example` gives the dtypes."""
        self.spec, self.seq_len, self.burn_in, self.device = spec, seq_len, burn_in, device
        self.rows_per_env = capacity // num_envs

        def rows(like: Tensor) -> Tensor:
            return like.new_empty((num_envs * self.rows_per_env, *like.shape), device=device)

        try:  # reshaped because a spec that came from a table gives a scalar observation the shape (1,)
            example = map_parts(np.reshape, example, spec.observation_shape)
            self.frames = map_parts(rows, spec.tensors(example))
            self.whole = map_parts(rows, spec.for_critics.tensors(example)) if spec.privileged else None
        except RuntimeError as error:
            raise UserError(f"There is no memory for {capacity:,} frames. Lower online.replay_size.") from error
        scores = torch.zeros(spec.actions.size)
        self.actions = rows(spec.choices.pick(scores, torch.argmax) if spec.discrete else scores)
        self.applied = rows(scores) if spec.limits_rate else self.actions
        self.allowed = rows(scores > 0) if spec.table.mask else None
        self.rewards, self.terminated = rows(torch.tensor(0.0)), rows(torch.tensor(False))
        self.written = [0] * num_envs  # how many rows each simulator has written in total
        self.running = [0] * num_envs  # the first row of each simulator's newest episode
        self._table = np.zeros((1, 2), dtype=np.int64)  # each episode's first row and length, then spare entries
        self._entry: dict[int, int] = {}  # maps an episode's first row to its index in `_table`

    def start_episode(self, env: int, observation: Observation, mask: np.ndarray | None = None) -> None:
        """Start an episode with its first observation, and the actions that it allows."""
        first = self.running[env] = self._write(env, observation, mask)
        if len(self._entry) == len(self._table):
            self._table = np.concatenate([self._table, self._table])
        self._entry[first] = len(self._entry)
        self._table[self._entry[first]] = first, 0

    def add(
        self,
        env: int,
        action: np.ndarray,
        reward: float,
        terminated: bool,
        successor: Observation,
        mask: np.ndarray | None = None,
        observation: Observation | None = None,
    ) -> None:
        """Append one step, in the user's units, to the simulator's current episode.

        `mask` is the successor's. `observation` is the one that was acted on, which only an actuator's rate needs.
        """
        length = self._table[self._entry[self.running[env]], 1]
        if length + 2 > self.rows_per_env:
            problem = f"An episode has outgrown the {self.rows_per_env:,} rows that each simulator has in the replay"
            raise UserError(f"{problem}. Raise online.replay_size, or set env.kwargs.max_episode_steps.")
        row = self._row(env, self.written[env] - 1)
        self.applied[row] = applied = torch.as_tensor(self.spec.actions.encode(np.asarray(action)[None])[0])
        if self.spec.limits_rate:
            previous = self.applied[self._row(env, self.written[env] - 2)].cpu() if length else applied
            raw = torch.as_tensor(observation).flatten() if self.spec.actuator else None
            position = self.spec.actuator_position(raw, previous, torch.tensor(length > 0))
            self.actions[row] = self.spec.amounts.to_move(applied, *position).clamp(-1, 1)
        self.rewards[row], self.terminated[row] = reward, terminated
        self._write(env, successor, mask)
        self._table[self._entry[self.running[env]], 1] += 1

    def ends_with(self, env: int, observations: Sequence[Observation], rewards: Sequence[float]) -> bool:
        """Whether these T+1 observations and T rewards are the latest that this simulator wrote."""
        rows = [self._row(env, self.written[env] - back) for back in range(len(observations), 0, -1)]
        stored, frames = named_parts(self.frames), zip(rows, map(self._frame, observations), strict=True)
        same = (torch.equal(stored[name][row].cpu(), part) for row, frame in frames for name, part in frame.items())
        return torch.equal(self.rewards[rows[:-1]].cpu(), torch.tensor(rewards)) and all(same)

    def draw(self, count: int) -> Slices:
        self.rebuild_index()
        return super().draw(count)

    def rebuild_index(self) -> None:
        """Rebuild the sampling index for the episodes that are stored now."""
        table = self._table[: len(self._entry)]
        self._build_index(table[:, 1])
        self.episodes = torch.as_tensor(table, device=self.device)

    def state_dict(self) -> dict[str, Any]:
        """Stores only the rows that were written."""
        used = self._used_rows()
        return {
            "columns": [column[used].cpu() for column in self._columns()],
            "written": self.written,
            "running": self.running,
            "table": torch.tensor(self._table[: len(self._entry)]),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.written, self.running, self._table = state["written"], state["running"], state["table"].numpy()
        self._entry = {first: entry for entry, first in enumerate(self._table[:, 0].tolist())}
        used = self._used_rows()
        for column, stored in zip(self._columns(), state["columns"], strict=True):
            column[used] = stored.to(self.device)

    def _columns(self) -> list[Tensor]:
        optional = [self.applied] * self.spec.limits_rate + ([] if self.allowed is None else [self.allowed])
        optional += [] if self.whole is None else named_parts(self.whole).values()
        return [*named_parts(self.frames).values(), self.actions, self.rewards, self.terminated, *optional]

    def _used_rows(self) -> Tensor:
        counts = (min(count, self.rows_per_env) for count in self.written)
        return torch.cat([self._row(env, 0) + torch.arange(count) for env, count in enumerate(counts)])

    def _frame(self, observation: Observation, whole: Frames | None = None) -> dict[str, Tensor]:
        stored, spec = (self.frames, self.spec) if whole is None else (whole, self.spec.for_critics)
        stored, parts = named_parts(stored), named_parts(spec.tensors(observation)).items()
        return {name: part.to(stored[name].dtype).reshape(stored[name].shape[1:]) for name, part in parts}

    def _write(self, env: int, observation: Observation, mask: np.ndarray | None) -> int:
        row = self._row(env, self.written[env])
        if row in self._entry:  # the last entry moves into the dropped episode's place
            hole, last = self._entry[row], self._table[len(self._entry) - 1]
            self._table[hole], self._entry[int(last[0])] = last, hole
            del self._entry[row]
        for name, part in self._frame(observation).items():
            named_parts(self.frames)[name][row] = part
        if self.whole is not None:
            for name, part in self._frame(observation, self.whole).items():
                named_parts(self.whole)[name][row] = part
        self.actions[row], self.rewards[row], self.terminated[row] = (0, 0, False)  # unused in an episode's last row
        self.applied[row] = 0
        if self.allowed is not None:
            self.allowed[row] = True if mask is None else self.spec.choices.allowed(torch.as_tensor(mask))
        self.written[env] += 1
        return row

    def _row(self, env: int, count: int) -> int:
        return env * self.rows_per_env + count % self.rows_per_env

    def _locate(self, episode: Tensor) -> tuple[Tensor, ...]:
        first, length = self.episodes[episode].split(1, dim=1)
        return first, first, length

    def _rows(self, first: Tensor, offsets: Tensor) -> Tensor:
        return first - first % self.rows_per_env + (first + offsets) % self.rows_per_env


def frame_bytes(frames: Frames) -> int:
    return sum(part.nbytes for part in named_parts(frames).values())
