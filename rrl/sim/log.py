"""A log's episodes as tensors by frame, and its division into blocks for training and for judging."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rrl.data import Dataset, Episodes, Spec

BLOCKS, SHORT_BLOCK, LONG_BLOCK = 30, 200, 1000  # neighbouring steps are alike, so whole blocks are dealt out
RECOVERY = 64  # steps
JUDGED_EVERY = 3  # one block in this many is the judge's


@dataclass(frozen=True)
class Log:
    """Each tensor has a row for each of the N frames. A step is named by the frame that it starts from."""

    observations: Tensor  # [N, D], in the user's units
    actions: Tensor  # [N, A] within ±1: the action that led to the frame
    rewards: Tensor  # [N], of the step from the frame
    terminated: Tensor  # [N] bool, likewise
    baseline: Tensor  # [N] bool, likewise
    first: Tensor  # [N]: the first frame of the frame's episode
    last: Tensor  # [N]: the last frame that may be reached from it

    @staticmethod
    def of(data: Dataset | Episodes, spec: Spec) -> "Log":
        episodes, baseline = (data.episodes, data.baseline) if isinstance(data, Dataset) else (data, None)
        ends, starts = episodes.last_steps + 1, episodes.first_frames
        observations = torch.as_tensor(
            np.asarray(episodes.observations), dtype=torch.float64 if spec.origin else torch.float32
        )
        applied = spec.actions.encode(episodes.actions)
        # Nothing is known of the time before an episode, so the plant is taken to have been at rest.
        resting = applied.mean(0)
        if spec.actuator:
            resting = spec.amounts.to_unit(observations[starts][:, list(spec.actuator)].float()).numpy()
        baseline = np.ones(len(applied), bool) if baseline is None else baseline
        by_step = (np.insert(it, ends, 0) for it in (episodes.rewards.astype("f4"), episodes.terminated, baseline))
        last = starts + episodes.lengths - ~episodes.complete
        bounds = (np.repeat(it, episodes.lengths + 1) for it in (starts, last))
        arrays = np.insert(applied, episodes.first_steps, resting, 0), *by_step, *bounds
        return Log(observations, *map(torch.as_tensor, arrays))

    def to(self, device: torch.device) -> "Log":
        return Log(*(getattr(self, name).to(device) for name in self.__dataclass_fields__))

    @cached_property
    def frames(self) -> Tensor:
        return torch.arange(len(self.first), device=self.first.device)

    @cached_property
    def starts(self) -> Tensor:
        """The frames at which an episode, or a run of this part's blocks, begins."""
        has_step = self.frames < self.last
        return self.frames[has_step & ((self.frames == self.first) | ~has_step.roll(1))]

    @cached_property
    def typical_length(self) -> int:
        """The steps in the unbroken run that the median step lies in."""
        lengths = self.last[self.starts] - self.starts
        return int(lengths.repeat_interleave(lengths).median())

    @cached_property
    def blocks(self) -> Tensor:
        """`[N]`: each frame's block. A short episode is one block."""
        size = min(max(len(self.first) // BLOCKS, min(SHORT_BLOCK, len(self.first) // 6), 1), LONG_BLOCK)
        lengths = torch.bincount(self.first)[self.first]
        pieces = ((lengths + size // 2) // size).clamp(min=1)
        piece = (self.frames - self.first) * pieces // lengths
        return torch.unique_consecutive(self.first + piece, return_inverse=True)[1]

    @cached_property
    def settled(self) -> Tensor:
        """`[N]` bool: the baseline's steps, less those in which it recovers from a manual spell, if enough remain."""
        last_manual = self.frames.where(~self.baseline & (self.frames < self.last), -RECOVERY - 1).cummax(0).values
        found = self.baseline & (self.frames - last_manual > RECOVERY)
        return found if 3 * found.sum() > self.baseline.sum() else self.baseline

    def part(self, judged: bool) -> "Log":
        """The log with only the judge's steps, or with only the others. Earlier frames still serve as history.

        The division depends on no seed, so that no run trains on what any judge of the same log sees.
        """
        groups = np.random.default_rng(0).random((int(self.blocks[-1]) // JUDGED_EVERY + 1, JUDGED_EVERY))
        is_judged = torch.as_tensor(groups == groups.max(1, keepdims=True), device=self.first.device).flatten()
        is_own = is_judged[self.blocks] == judged
        next_foreign = self.frames.where(~is_own, len(is_own)).flip(0).cummin(0).values.flip(0)
        return replace(self, last=self.last.minimum(next_foreign), terminated=self.terminated & is_own)

    def steps(self, before: int = 0, after: int = 1) -> Tensor:
        """The frames that have at least this many frames before and after them."""
        return self.frames[(self.frames - self.first >= before) & (self.last - self.frames >= after)]

    def around(self, frames: Tensor, start: int, stop: int) -> Tensor:
        """`[B, stop - start]`: the frames at these offsets from `frames` `[B]`, with the episode's ends repeated."""
        wanted = frames[:, None] + torch.arange(start, stop, device=frames.device)
        return wanted.clamp(self.first[frames, None], self.last[frames, None])


def draw(frames: Tensor, count: int) -> Tensor:
    return frames[torch.randint(len(frames), (count,), device=frames.device)]


def spread(frames: Tensor, count: int) -> Tensor:
    """`count` of the `frames`, evenly spaced, or all of them if there are fewer."""
    count = min(count, len(frames))
    return frames[(torch.arange(count, device=frames.device) * 2 + 1) * len(frames) // (2 * max(count, 1))]
