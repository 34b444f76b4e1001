"""The replay buffer for offline data. It keeps the episodes on the training device, and samples slices of them."""

import copy
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rrl.core import UserError
from rrl.core.observations import map_parts
from rrl.data import Batch, Episodes, Frames, Spec, encode_actions

BUCKET_RATIO = 1.5  # the longest episode in a length bucket is at most this many times the shortest


class Slices(NamedTuple):
    episode: Tensor  # [B]
    start: Tensor  # [B, 1]: the first supervised step
    stop: Tensor  # [B, 1]: the step after the last
    seq_len: int  # the batch's T
    burn_in: int  # the batch's K


class ReplayBuffer:
    """Samples so that every step is equally likely to be supervised (included in the loss).

    A window of `seq_len` steps may extend past either end of its episode, and is clipped to it. Each step
    then lies in exactly `seq_len` windows, the first and the last ones too, and windows are drawn uniformly.
    With no `seq_len`, a row is a whole episode.
    """

    supervised: Tensor | None = None  # [S] bool: if set, the only steps that count in a loss
    whole: Frames | None = None  # under `env.privileged`, the frames with nothing hidden
    to_go: Tensor | None = None  # [S+E]: the return to go, by frame
    offsets: Tensor | None = None  # [E, 1]: if set, the rows of `episodes` are pieces that begin at these steps

    def __init__(self, episodes: Episodes, spec: Spec, seq_len: int | None, burn_in: int, device: torch.device) -> None:
        def stored(array: np.ndarray, dtype: torch.dtype | None = None) -> Tensor:
            return torch.as_tensor(array, dtype=dtype).to(device)

        lengths = episodes.learnable_lengths
        if not lengths.any():
            problem = "No step has a successor: each episode is one row long and ends in a time limit"
            raise UserError(f"{problem}. Check the end flags.")
        self.seq_len, self.burn_in, self.device = seq_len, burn_in, device
        self.frames = map_parts(lambda part: part.to(device), spec.tensors(episodes.observations))
        if spec.privileged:
            self.whole = map_parts(lambda part: part.to(device), spec.for_critics.tensors(episodes.observations))
        self.to_go = stored(episodes.returns_to_go)
        applied, learned = encode_actions(episodes, spec)
        self.actions = stored(learned)
        self.applied = self.actions if applied is learned else stored(applied)
        self.allowed = None if episodes.masks is None else spec.choices.allowed(stored(episodes.masks))
        self.rewards = stored(episodes.rewards, torch.float32)
        self.terminated = stored(episodes.terminated)
        self._build_index(lengths)
        self.episodes = stored(np.stack([episodes.first_steps, episodes.first_frames, lengths], 1))

    def sample(self, batch_size: int) -> Batch:
        return self.gather(self.draw(batch_size))

    def draw(self, count: int) -> Slices:
        if self.seq_len:
            return self._windows(torch.randint(self.num_windows, (count,), device=self.device))
        episode, longest = self.buckets.draw(count)
        length = self._locate(episode)[2]
        return Slices(episode, torch.zeros_like(length), length, longest, 0)

    def slices(self, windows: Tensor) -> Batch:
        """The batch for `windows` `[B]`, numbered from 0 to `num_windows` through the episodes."""
        return self.gather(self._windows(windows))

    def gather(self, slices: Slices) -> Batch:
        episode, start, stop, seq_len, burn_in = slices
        first_step, first_frame, length = self._locate(episode)
        last = length - 1 if self.offsets is None else length - 1 + self.offsets[episode]
        begin = (start - burn_in).clamp(min=0)  # burn-in stops at the episode's start

        # Padding repeats the slice's last row, so nothing outside the episode is ever read.
        columns = torch.arange(burn_in + seq_len + 1, device=self.device)
        frames = torch.minimum(begin + columns, stop)
        supervised = start + columns[:seq_len]
        steps = self._rows(first_step, torch.minimum(supervised, stop - 1))
        seen, before = self._rows(first_frame, frames), self._rows(first_frame, (begin - 1).clamp(min=0))[:, 0]
        if (allowed := self.allowed) is not None:
            allowed = allowed[self._rows(first_frame, torch.minimum(start + columns[: seq_len + 1], stop))]
        led, whole = self._rows(first_step, (frames - 1).clamp(min=0)), self.whole
        if whole is not None:
            whole = map_parts(lambda part: part[torch.cat([before[:, None], seen], 1)], whole)
        return Batch(
            observations=map_parts(lambda part: part[seen], self.frames),
            previous_actions=self.applied[led],
            previous_frame=map_parts(lambda part: part[before], self.frames),
            started=begin[:, 0] > 0,
            burn_in=(start - begin)[:, 0],
            actions=self.actions[steps],
            rewards=self.rewards[steps],
            terminated=self.terminated[steps],
            mask=supervised < stop if self.supervised is None else (supervised < stop) & self.supervised[steps],
            next_actions=self.actions[self._rows(first_step, torch.minimum(supervised + 1, last))],
            has_next=supervised < last,
            allowed=allowed,
            previous_rewards=self.rewards[led],
            time_steps=frames,
            returns_to_go=None if self.to_go is None else self.to_go[seen],
            whole=whole,
        )

    def split(self, share: float) -> tuple["ReplayBuffer", "ReplayBuffer | None"]:
        """Training and held-out buffers that share this one's arrays. The second has about `share` of the steps."""
        table = self.episodes.cpu().numpy()
        table = table[table[:, 2] > 0]
        if share * len(table) >= 1:
            held, kept = np.split(np.random.default_rng(0).permutation(table), [math.ceil(share * len(table))])
        elif not self.seq_len:  # splitting an episode could separate a cue from the step that needs it
            return self, None
        else:  # with few episodes, hold out the middle of each, because starts and ends are too rare to lose
            size = (share * table[:, 2:]).astype(int)
            start = (table[:, 2:] - size) // 2
            pieces = [(0 * start, start), (start, size), (start + size, table[:, 2:] - start - size)]
            head, held, tail = (np.hstack([table[:, :2], length, offset]) for offset, length in pieces)
            whole = np.hstack([table, 0 * start])
            kept = np.vstack([head[size[:, 0] > 0], tail[size[:, 0] > 0], whole[size[:, 0] == 0]])
        return (self._subset(kept), self._subset(held)) if held[:, 2].any() else (self, None)

    def _subset(self, table: np.ndarray) -> "ReplayBuffer":
        """A fourth column holds the offsets. A piece keeps its episode's first rows, so burn-in may precede it."""
        part, stored = copy.copy(self), torch.as_tensor(table, device=self.device)
        part.episodes, part.offsets = stored[:, :3], stored[:, 3:] if table.shape[1] > 3 else None
        part._build_index(table[:, 2])
        return part

    def _build_index(self, lengths: np.ndarray) -> None:
        """Prepare to sample from episodes with these `[E]` lengths."""
        if self.seq_len:
            ends = np.cumsum(np.where(lengths > 0, lengths + self.seq_len - 1, 0))
            self.num_windows, self.window_ends = int(ends[-1]), torch.as_tensor(ends, device=self.device)
        else:
            self.buckets = LengthBuckets(lengths, self.device)

    def _windows(self, windows: Tensor) -> Slices:
        assert self.seq_len
        episode = torch.searchsorted(self.window_ends, windows, right=True)
        length = self._locate(episode)[2]
        start = length + (windows - self.window_ends[episode])[:, None]  # from 1 - seq_len to length - 1
        start, stop = start.clamp(min=0), torch.minimum(start + self.seq_len, length)
        if self.offsets is not None:
            start, stop = start + self.offsets[episode], stop + self.offsets[episode]
        return Slices(episode, start, stop, self.seq_len, self.burn_in)

    def _locate(self, episode: Tensor) -> tuple[Tensor, ...]:
        """The first step's row, the first frame's row and the length of each `episode` `[B]`, as `[B, 1]`."""
        return self.episodes[episode].split(1, dim=1)

    def _rows(self, first: Tensor, offsets: Tensor) -> Tensor:
        """The storage rows that are `offsets` after an episode's `first` row. The ring buffer wraps them around."""
        return first + offsets


class LengthBuckets:
    """Draws a bucket of similar lengths by its share of the steps, so all steps weigh the same in a mean loss."""

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        """`lengths` `[E]` may hold zeros, which are never drawn."""
        used = np.flatnonzero(lengths)
        bucket = (np.log(lengths[used]) / np.log(BUCKET_RATIO)).astype(np.int8)
        order = np.argsort(bucket, kind="stable")
        starts = np.unique(bucket[order], return_index=True)[1]
        self.episodes = torch.as_tensor(used[order], device=device)
        self.bounds: list[int] = [*starts.tolist(), len(used)]
        self.longest: list[int] = np.maximum.reduceat(lengths[used[order]], starts).tolist()
        self.steps = torch.as_tensor(np.add.reduceat(lengths[used[order]], starts), dtype=torch.float64)

    def draw(self, count: int) -> tuple[Tensor, int]:
        """`[count]` episodes and their bucket's longest length. The bucket is drawn on the CPU to avoid a GPU sync."""
        bucket = int(self.steps.multinomial(1))
        places = torch.randint(self.bounds[bucket], self.bounds[bucket + 1], (count,), device=self.episodes.device)
        return self.episodes[places], self.longest[bucket]
