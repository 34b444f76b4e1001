"""`Episodes`, the format that every reader produces, and `Dataset`, which adds their metadata."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rrl.core import category_key, format_names, require
from rrl.core.observations import Observation, Shape, map_parts, named_parts
from rrl.data.table_columns import TableColumns

if TYPE_CHECKING:  # loading a policy must not import Gymnasium
    import gymnasium as gym

FRAGMENT_SHARE = 0.05  # of the usual episode's length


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
    masks: np.ndarray | None = None  # [S+E, mask_size] bool: the discrete actions that were allowed at each frame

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
    def returns_to_go(self) -> np.ndarray:
        """`[S+E]` in float32: the sum of the rewards from each frame to its episode's end."""
        earned = np.insert(self.rewards, self.first_steps, 0).cumsum(dtype=np.float64)
        earned -= earned[self.first_frames + self.lengths].repeat(self.lengths + 1)
        return -earned.astype(np.float32)

    @property
    def fragments(self) -> np.ndarray:
        """`[E]` bool: the episodes that were cut off so early that their returns say nothing about a whole one."""
        usual = np.quantile(
            self.lengths, 0.5, weights=self.lengths, method="inverted_cdf"
        )  # of a random step's episode
        return ~self.ends_terminated & (self.lengths < FRAGMENT_SHARE * usual)

    @property
    def whole_returns(self) -> np.ndarray:
        """The returns of all episodes but the fragments."""
        return self.returns[~self.fragments]

    @property
    def logged_frames(self) -> np.ndarray:
        """`[S+E]` bool: false for a last observation that is only a copy of the one before."""
        logged = np.ones(len(self.rewards) + len(self.lengths), dtype=bool)
        logged[(self.first_frames + self.lengths)[~self.complete]] = False
        return logged

    @property
    def ends_terminated(self) -> np.ndarray:
        """`[E]` bool: whether the last step terminates."""
        return self.terminated[self.last_steps]

    @property
    def learnable_lengths(self) -> np.ndarray:
        """`[E]`: the lengths, minus any last step that neither terminates nor has a next observation."""
        return self.lengths - ~(self.complete | self.ends_terminated)

    def first_steps_of_each(self, lengths: np.ndarray) -> tuple["Episodes", np.ndarray]:
        """The episodes cut to `lengths` `[E]`, without any that become empty, and which `[S]` steps they keep."""

        def kept(have: np.ndarray, keep: np.ndarray) -> np.ndarray:
            return np.repeat(np.tile([True, False], len(have)), np.stack([keep, have - keep], 1).ravel())

        steps, frames = kept(self.lengths, lengths), kept(self.lengths + 1, lengths + (lengths > 0))
        if steps.all():
            return self, steps
        observations = map_parts(lambda part: part[frames], self.observations)
        columns = self.actions[steps], self.rewards[steps], self.terminated[steps]
        complete = (self.complete | (lengths < self.lengths))[lengths > 0]
        masks = None if self.masks is None else self.masks[frames]
        return Episodes(observations, *columns, lengths[lengths > 0], complete, masks), steps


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
    requirements: tuple[str, ...] = ()  # the versions of the packages that it was recorded with, as pip writes them
    score_scale: ScoreScale | None = None
    notes: list[str] = field(default_factory=list)  # tells the user which rules the reader applied
    observation_space: "gym.Space | None" = None  # where the file declares it
    columns: dict[str, list[str]] = field(default_factory=dict)  # the file's column names by role, plus `ignored`
    table: TableColumns = field(default_factory=TableColumns)
    integer_actions: tuple[bool, ...] = ()  # in a table, whether each entry of the action is written as an integer
    missing: dict[str, int] = field(default_factory=dict)  # in a table, the number of missing cells by column
    baseline: np.ndarray | None = None  # [S] bool: the steps that `env.baseline` selects
    broken: dict[str, np.ndarray] = field(default_factory=dict)  # by constraint, [S] bool: the steps that break it
    success_rate: float | None = None  # the share of the episodes that succeed, if the data marks that
    has_rewards: bool = True  # false where the file has no rewards, and they are filled with zeros

    def with_categories_of(self, other: TableColumns) -> "Dataset":
        """Renumber the categories as `other` does, since another log may lack some of them."""
        episodes, own = self.episodes, self.table
        if (own.categories, own.action_categories) == (other.categories, other.action_categories):
            return self
        observations = _renumbered(episodes.observations, own.observation, own.categories, other.categories)
        actions = _renumbered(episodes.actions, own.action, own.action_categories, other.action_categories)
        table = replace(own, categories=other.categories, action_categories=other.action_categories)
        return replace(self, episodes=replace(episodes, observations=observations, actions=actions), table=table)

    def shaped_as(self, shapes: Shape | dict[str, Shape]) -> "Dataset":
        """Reshape scalar observations, which may be logged with shape `()` or `(1,)`, to match `shapes`."""
        parts, wanted = dict(named_parts(self.episodes.observations)), named_parts(shapes)
        for name, part in parts.items():
            if {part.shape[1:], wanted.get(name)} == {(), (1,)}:
                parts[name] = part.reshape(-1, *wanted[name])
        table = self.table if wanted.get("") else TableColumns(action=self.table.action, mask=self.table.mask)
        return replace(self, episodes=replace(self.episodes, observations=parts.get("", parts)), table=table)


def _renumbered(array: Any, columns: tuple[str, ...], own: dict[int, Any], wanted: dict[int, Any]) -> Any:
    array = array.copy() if own else array
    for entry, labels in own.items():
        known = [category_key(label) for label in wanted.get(entry, ())]
        new = [label for label in labels if category_key(label) not in known]
        require(not new, f"{columns[entry]} holds {format_names(new)}, which the run's own data did not.")
        array[:, entry] = np.array([known.index(category_key(label)) for label in labels])[array[:, entry].astype(int)]
    return array
