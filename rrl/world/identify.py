"""Decides, for each action, whether the log shows its effect, and says from what."""

from typing import NamedTuple

import numpy as np
import torch

from rrl.core import counted, format_names
from rrl.sim.log import Log
from rrl.sim.model import WorldModel
from rrl.world.excitation import Excitation, Signals, find_excitation
from rrl.world.instrumental import MAX_ACTIONS, InstrumentalFit, increments
from rrl.world.series import LONGEST_LAG, Series, standardized
from rrl.world.transfer import Transfer

STEP_TEST = "Run a step test: move the set point, or the action by hand, up and down a dozen times, and log that"
COARSE = 1.5  # of its smallest logged step: a reading that varies less than this hides small effects
WRAP = 0.8  # an angle wraps if it jumps by this share of its range, while it usually moves by a tenth of the rest


class Effects(NamedTuple):
    identified: tuple[bool, ...]  # by action
    evidence: tuple[str, ...]
    answering: tuple[int, ...]  # the observation's entries on which some action has a known effect
    delay: int = 0
    read: tuple[int, ...] = ()  # the entries that a learned reward or end depends on, but that the world only replays


class Identification:
    """What the `log`'s steps show. `scales` is a measured `WorldModel` of any kind."""

    def __init__(self, scales: WorldModel, log: Log) -> None:
        self.scales, self.log, self.series, roles = scales, log, Series.of(log), scales.roles

        def prepared(entries: tuple[int, ...]) -> np.ndarray:
            found = scales.spec.of_entries(entries).prepare(log.observations) if entries else log.actions[:, :0]
            return torch.as_tensor(found).cpu().numpy()

        outputs, exogenous = np.hsplit(scales.standardize(log.observations).cpu().numpy(), [scales.outputs])
        self.wrapped, steps = self._unwrap(outputs), abs(np.diff(outputs, axis=0))[self.series.rows - 1]
        self.is_coarse = outputs.std(0) < COARSE * np.where(steps > 0, steps, np.inf).min(0, initial=np.inf)
        others = (standardized(prepared(entries)) for entries in (roles.setpoints, scales.spec.actuator))
        self.signals = Signals(outputs, exogenous[:, : prepared(roles.exogenous).shape[1]], *others)
        self.excitation: Excitation = find_excitation(self.series, self.signals, scales.spec.amounts)
        self.has_many_actions = self.excitation.moved.sum() > MAX_ACTIONS

    def _unwrap(self, outputs: np.ndarray) -> list[int]:
        """Makes the `outputs` that wrap around continuous, in place, and returns their entries."""
        spans, rows = np.ptp(outputs, axis=0), self.series.rows
        changes = abs(outputs[rows] - outputs[rows - 1])
        is_between = (changes > (1 - WRAP) * spans) & (changes <= WRAP * spans)
        wraps = (changes > WRAP * spans).sum(0) > is_between.sum(0) + 1
        wraps &= ((changes > 0) & (changes < (1 - WRAP) * spans)).sum(0) > len(rows) / 2
        for column in np.flatnonzero(wraps):
            outputs[:, column] = np.unwrap(outputs[:, column], period=spans[column])
        return np.compress(wraps, self.scales.roles.learned).tolist()

    def fit_transfer(self, needed: list[int]) -> tuple[Transfer, np.ndarray]:
        """Also `[A, Y]`, which effects are significant. A `needed` entry is not one guess among many.

        Moves that feedback does not explain may still follow a measurement that was not logged. So they serve only
        where set points and manual moves are not enough.
        """
        scales, tests, everything = self.scales, self.scales.outputs * self.log.actions.shape[1], self.excitation
        if self.has_many_actions:
            everything = everything.without_exploration().without_instruments()
        options = [everything.without_exploration()] * bool(everything.instruments.size and everything.random.any())
        for self.excitation in [*options, everything]:
            fitter = InstrumentalFit(self.series, self.signals, self.excitation, Transfer.members, torch.initial_seed())
            columns = zip(scales.roles.learned, self.signals.outputs.T, strict=True)
            fits = [fitter.fit(column, 1 if entry in needed else tests) for entry, column in columns]
            steps = [
                [increments(*it).cumsum().cumsum() for it in zip(f.poles[0], f.taps[0], strict=True)] for f in fits
            ]
            significant = self.plausible(np.stack([fit.significant for fit in fits], 1), np.transpose(steps, (1, 2, 0)))
            if (significant.any(1) == everything.moved).all():
                break
        for fit in fits:
            fit.taps[:, ~significant.any(1)] = 0
        return Transfer.of(scales, fits, self.log.actions.double().mean(0)), significant

    def plausible(self, significant: np.ndarray, responses: np.ndarray) -> np.ndarray:
        """`significant` `[A, Y]`, less the actions whose step `responses` `[A, steps, Y]` contradict the feedback.

        A loop is stable only if an action lowers the error that called for it. What an action merely reveals has the
        other sign, and what looks like excitation may be no more than that.
        """
        found, feedback = self.excitation, self.excitation.feedback
        pull = (feedback.level if feedback.integrates else feedback.pull)[: self.scales.outputs]
        is_wrong = (pull.T * responses[:, :LONGEST_LAG].mean(1) * significant).sum(1) > 0
        is_wrong &= (found.random > 0) | feedback.integrates  # else `pull` is too vague to overrule a step test
        return significant & (found.moved & ~is_wrong)[:, None] & ~self.is_coarse

    def effects(self, significant: np.ndarray) -> Effects:
        """From `[A, Y]` bool."""
        scales, found, evidence = self.scales, self.excitation, []
        setpoints = scales.spec.of_entries(scales.roles.setpoints)
        entries = [entry for entry, _ in setpoints.one_hot_layout] if scales.roles.setpoints else []
        names = [scales.names[entry] for entry in entries or scales.roles.setpoints]
        for at, (action, answers) in enumerate(zip(scales.action_names, significant, strict=True)):
            counts = dict(zip(names, found.setpoints[:, at], strict=True))
            sources = [f"{counted(count, 'change')} of {name}" for name, count in counts.items() if count]
            sources += [counted(found.manual[at], "manual move")] * bool(found.manual[at])
            sources += [f"{counted(found.random[at], 'move')} that feedback does not explain"] * bool(found.random[at])
            columns = format_names([scales.names[entry] for entry in np.compress(answers, scales.roles.learned)])
            if answers.any():
                evidence.append(f"Its effect on {columns} is identified from {' and '.join(sources)}.")
            elif self.has_many_actions:
                limit = f"Transfer functions are fitted for at most {MAX_ACTIONS} actions, and no direct model shows"
                evidence.append(f"{limit} the effect of {action}. Split the task, or log more random variation.")
            elif sources and self.is_coarse.all():
                evidence.append(f"The readings are logged too coarsely to show the effect of {action}. {STEP_TEST}.")
            elif sources:
                evidence.append(f"No clear effect of {action} shows in {' and '.join(sources)}. {STEP_TEST}.")
            elif np.ptp(self.series.actions[self.series.rows, at]):
                evidence.append(f"Only feedback moved {action}, so the log cannot show its effect. {STEP_TEST}.")
            else:
                evidence.append(f"{action} never varies in the log, so its effect is unknown. {STEP_TEST}.")
        answering = set(np.compress(significant.any(0), scales.roles.learned).tolist()) - set(self.wrapped)
        return Effects(tuple(bool(it.any()) for it in significant), tuple(evidence), tuple(sorted(answering)))
