"""A log's episodes as tensors by frame, from which a world is fitted and its rollouts start."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rrl.data import Episodes, Spec

FOLDS = 10  # stretches of the log are dealt into this many folds, of which each is held out in turn
SHORTEST_STRETCH, LONGEST_STRETCH = 16, 1000


@dataclass(frozen=True)
class Log:
    """Each tensor has a row for each of the N frames. A step is named by the frame that it starts from."""

    observations: Tensor  # [N, D], in the user's units
    actions: Tensor  # [N, A] within ±1: the action that led to the frame
    rewards: Tensor  # [N], of the step from the frame
    terminated: Tensor  # [N] bool, likewise
    baseline: Tensor  # [N] bool, likewise
    first: Tensor  # [N]: the first frame of the frame's episode
    last: Tensor  # [N]: its last frame that was really logged

    @staticmethod
    def of(episodes: Episodes, spec: Spec, baseline: np.ndarray | None = None) -> "Log":
        ends, starts = episodes.last_steps + 1, episodes.first_frames
        observations = torch.as_tensor(np.asarray(episodes.observations), dtype=torch.float32)
        applied = spec.actions.encode(episodes.actions)
        # Nothing is known of the time before an episode, so the plant is taken to have been at rest.
        resting = (
            spec.amounts.to_unit(observations[starts][:, list(spec.actuator)]).numpy()
            if spec.actuator
            else applied.mean(0)
        )
        by_step = (
            episodes.rewards.astype(np.float32),
            episodes.terminated,
            np.ones(len(applied), bool) if baseline is None else baseline,
        )
        bounds = (
            np.repeat(it, episodes.lengths + 1) for it in (starts, starts + episodes.lengths - ~episodes.complete)
        )
        arrays = (
            np.insert(applied, episodes.first_steps, resting, 0),
            *(np.insert(it, ends, 0) for it in by_step),
            *bounds,
        )
        return Log(observations, *map(torch.as_tensor, arrays))

    def to(self, device: torch.device) -> "Log":
        return Log(*(part.to(device) for part in self.to_dict().values()))

    def to_dict(self) -> dict[str, Any]:
        return {key.name: getattr(self, key.name) for key in fields(self)}

    def head(self, frames: int) -> "Log":
        """A copy of the first `frames`."""
        parts = {name: part[:frames].clone() for name, part in self.to_dict().items()}
        return Log(**parts | {"last": parts["last"].clamp(max=frames - 1)})

    @property
    def frames(self) -> Tensor:
        return torch.arange(len(self.first), device=self.first.device)

    @property
    def typical_length(self) -> int:
        """The steps in the episode of the median frame."""
        return int((self.last - self.first).median())

    @property
    def ends_are_trips(self) -> bool:
        """Whether true ends are failures that the reward does not charge for, so that a policy could seek them.

        So they are if the rewards are costs, and ends are rarer than time limits and are not rewarded.
        """
        rewards, ends = self.rewards[self.steps()], self.rewards[self.terminated]
        is_rare = 0 < len(self.first[self.terminated].unique()) < len(self.first.unique()) / 2
        return bool(is_rare and rewards.mean() < 0 and ends.mean() <= rewards.mean() + rewards.std())

    def steps(self, before: int = 0, after: int = 1) -> Tensor:
        """The frames that have at least this many frames of their episode before and after them."""
        frames = self.frames
        return frames[(frames - self.first >= before) & (self.last - frames >= after)]

    def around(self, frames: Tensor, start: int, stop: int) -> Tensor:
        """`[B, stop - start]`: the frames at these offsets from `frames` `[B]`, with the episode's ends repeated."""
        wanted = frames[:, None] + torch.arange(start, stop, device=frames.device)
        return wanted.clamp(self.first[frames, None], self.last[frames, None])

    def folds(self, seed: int) -> Tensor:
        """`[N]`: each frame's fold. Neighbouring steps are alike, so whole stretches are dealt out."""
        length = min(max(len(self.first) // (2 * FOLDS), SHORTEST_STRETCH), LONGEST_STRETCH)
        pieces = ((self.last - self.first + length // 2) // length).clamp(min=1)
        piece = ((self.frames - self.first) * pieces // (self.last - self.first).clamp(min=1)).clamp(max=pieces - 1)
        stretch = torch.unique_consecutive(self.first + piece, return_inverse=True)[1]
        order = np.random.default_rng(seed).permutation(int(stretch[-1]) + 1)
        return torch.as_tensor(order % FOLDS, device=stretch.device)[stretch]


def draw(frames: Tensor, count: int) -> Tensor:
    return frames[torch.randint(len(frames), (count,), device=frames.device)]
