"""The role of each entry of an observation in a world."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Roles:
    """Entries are indices into the observation. One that has no role is hidden, and is left out of the world."""

    learned: tuple[int, ...]
    exogenous: tuple[int, ...]  # replayed from the log, and inputs of the plant
    declared: tuple[int, ...]  # `env.exogenous` and then `env.setpoints`, in their order
    learns_reward: bool
    learns_ends: bool
    setpoints: tuple[int, ...] = ()  # replayed, and read only by the controller and the formulas

    @property
    def replayed(self) -> tuple[int, ...]:
        return self.exogenous + self.setpoints


def entry_names(columns: tuple[str, ...], otherwise: str, size: int) -> list[str]:
    """A name for each entry. Those of a column that holds a vector get their index."""
    columns = columns or (otherwise,) * size
    return [it if columns.count(it) == 1 else f"{it}[{columns[:at].count(it)}]" for at, it in enumerate(columns)]
