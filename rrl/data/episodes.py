"""`Episodes`, the format that every reader produces, and `Dataset`, which adds their metadata."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rrl.core.observations import Observation, Shape, named_parts

if TYPE_CHECKING:  # loading a policy must not import Gymnasium
    import gymnasium as gym


@dataclass(frozen=True)
class Episodes:
    """E episodes of S steps in total, concatenated. An episode of T steps has T+1 observations.

    Where an episode ends (the history is reset) and where it terminates (nothing is bootstrapped) are
    separate facts: a time limit only ends the episode, and a goal state that the agent stays in only terminates.
    """

    observations: Observation  # [S+E, *observation_shape]
    actions: np.ndarray  # [S, *action_shape], as logged
    rewards: np.ndarray  # [S]
    terminated: np.ndarray  # [S] bool
    lengths: np.ndarray  # [E]
    complete: np.ndarray  # [E] bool: false where the last observation is only a copy of the one before

    @property
    def first_steps(self) -> np.ndarray:
        """`[E]`: where each episode starts in the per-step arrays."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def last_steps(self) -> np.ndarray:
        """`[E]`: where each episode's last step is in the per-step arrays."""
        return np.cumsum(self.lengths) - 1

    @property
    def first_frames(self) -> np.ndarray:
        """`[E]`: where each episode starts in `observations`."""
        return self.first_steps + np.arange(len(self.lengths))

    @property
    def returns(self) -> np.ndarray:
        return np.add.reduceat(self.rewards, self.first_steps, dtype=np.float64)

    @property
    def ends_terminated(self) -> np.ndarray:
        """`[E]` bool: whether the last step terminates."""
        return self.terminated[self.last_steps]

    @property
    def learnable_lengths(self) -> np.ndarray:
        """`[E]`: the lengths, minus any last step that neither terminates nor has a next observation."""
        return self.lengths - ~(self.complete | self.ends_terminated)


class ScoreScale(NamedTuple):
    """The reference returns that map to normalised scores of 0 and 100, and the name of their source."""

    name: str
    low: float
    high: float

    def score(self, mean_return: float) -> float:
        return 100 * (mean_return - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Dataset:
    episodes: Episodes
    sha256: str  # of the files that hold the arrays
    action_space: "gym.Space | None" = None  # where the file declares it
    action_type: str | None = None  # where the file declares only discrete or continuous
    env_id: str | None = None  # the simulator that the file names; rrl never creates one from this field
    score_scale: ScoreScale | None = None
    notes: list[str] = field(default_factory=list)  # tells the user which rules the reader applied
    observation_space: "gym.Space | None" = None  # where the file declares it
    columns: dict[str, list[str]] = field(default_factory=dict)  # the file's column names by role, plus `ignored`
    features: list[str] = field(default_factory=list)  # in a table, the column of each entry of an observation
    has_rewards: bool = True  # false where the file has no rewards, and they are filled with zeros

    def shaped_as(self, shapes: Shape | dict[str, Shape]) -> "Dataset":
        """Reshape scalar observations, which may be logged with shape `()` or `(1,)`, to match `shapes`."""
        parts, wanted = dict(named_parts(self.episodes.observations)), named_parts(shapes)
        for name, part in parts.items():
            if {part.shape[1:], wanted.get(name)} == {(), (1,)}:
                parts[name] = part.reshape(-1, *wanted[name])
        return replace(self, episodes=replace(self.episodes, observations=parts.get("", parts)))
