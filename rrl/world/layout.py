"""What a world does with each entry of an observation: learn it, replay it, compute it, or leave it out."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rrl.config import EnvConfig
from rrl.core import UserError, format_names, print_note, require
from rrl.data import Dataset, Spec
from rrl.data.prepare import observation_indices
from rrl.world.objective import computable_formulas

RARE_CHANGE = 0.03  # an entry that changes in fewer of the steps than this is a setting, such as a target


@dataclass(frozen=True)
class Layout:
    spec: Spec
    learned: tuple[int, ...]
    exogenous: tuple[int, ...]  # replayed from the log
    declared: tuple[int, ...]  # those of them that `env.exogenous` lists, in its order
    learns_reward: bool
    learns_ends: bool

    @property
    def size(self) -> int:
        return math.prod(self.spec.observation_shape)  # type: ignore[arg-type]

    @cached_property
    def names(self) -> list[str]:
        return _entry_names(self.spec.table.observation, "obs", self.size)

    @cached_property
    def action_names(self) -> list[str]:
        return _entry_names(self.spec.table.action, "action", self.spec.actions.size)

    @property
    def known(self) -> set[int]:
        return {*self.learned, *self.exogenous, *self.spec.actuator}

    @cached_property
    def inputs(self) -> Spec:
        """Its `prepare` gives the learned entries and then the exogenous ones, with categories one-hot."""
        return replace(self.spec, observe=self.learned + self.exogenous)


def _entry_names(columns: tuple[str, ...], otherwise: str, size: int) -> list[str]:
    columns = columns or (otherwise,) * size
    return [
        name if columns.count(name) == 1 else f"{name}[{columns[:at].count(name)}]" for at, name in enumerate(columns)
    ]


def require_modellable(spec: Spec) -> None:
    needs = "A world needs observations that are one vector of numbers, and continuous actions"
    require(not spec.discrete, f"{needs}. These actions are discrete: use algo=cql.")
    require(not spec.amounts.labels, f"{needs}. These actions include a choice: use algo=td3_bc or algo=cql.")
    is_vector = isinstance(spec.observation_shape, tuple) and len(spec.observation_shape) == 1 and not spec.labels
    require(
        is_vector, f"{needs}. These have shape {spec.observation_shape}, or are labels: use algo=td3_bc or algo=cql."
    )


def choose_layout(dataset: Dataset, spec: Spec, env: EnvConfig, quiet: bool = False) -> Layout:
    """A world has the entries that the policy sees, and those that the formulas read."""
    require_modellable(spec)
    episodes, frames = dataset.episodes, np.asarray(dataset.episodes.observations)
    every = range(frames.shape[1])
    formulas = computable_formulas(env, spec, set(every))
    read = {
        it.entry.position for formula in formulas.values() for it in formula.reads if it.entry.array == "observation"
    }
    declared = observation_indices("env.exogenous", env.exogenous, spec.observation_shape, spec.table.observation)
    if both := set(declared) & set(spec.actuator):
        raise UserError(f"Entry {both.pop()} of the observation is in both env.exogenous and env.actuator.")
    rest = sorted({*(spec.observe or every), *read} - {*declared, *spec.actuator})

    steps = np.delete(np.arange(len(frames)), episodes.first_frames + episodes.lengths)
    steps = steps[:: 1 + len(steps) // 200_000]
    changed = frames[steps + 1] != frames[steps]
    changes, repeated = changed.mean(0), (changed & (frames[steps] != frames[steps - 1])).mean(0)
    # Gaussian noise would turn a target's rare jumps into a drift at every step.
    is_setting = (changes < RARE_CHANGE) & (2 * repeated <= changes)  # one that mostly rests at a bound moves in runs
    settings = [entry for entry in rest if is_setting[entry] or entry in spec.table.categories]
    learned = tuple(entry for entry in rest if entry not in settings)
    learns_reward = dataset.has_rewards and "env.reward" not in formulas
    layout = Layout(
        spec, learned, (*declared, *settings), tuple(declared), learns_reward, bool(episodes.terminated.any())
    )
    require(
        learned, "A world has nothing to learn here: every observation is exogenous, an actuator, or hardly changes."
    )
    if not quiet and (guessed := [layout.names[entry] for entry in settings if changes[entry]]):
        print_note(
            f"The world replays {format_names(guessed)} as if in env.exogenous: each is a category, or rarely changes."
        )
    return layout
