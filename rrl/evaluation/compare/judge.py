"""Judges policies in a world that was fitted apart from any that trained them."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import trange

from rrl.algos.bc import BCConfig
from rrl.algos.common import make_learner
from rrl.config import Config, ModelConfig
from rrl.core import format_names
from rrl.data import measure_scales
from rrl.data.replay import ReplayBuffer
from rrl.deploy.policy import Policy, load_policy
from rrl.evaluation.compare.players import WARM_UP, Arena, Played, Player, Stretches
from rrl.evaluation.compare.verdict import (
    ENOUGH_STEPS,
    Estimate,
    extrapolation_error,
    is_broken_more_often,
    judge,
    too_short,
)
from rrl.runtime import check_stop, seeded
from rrl.runtime.trace import Traced
from rrl.training import Task
from rrl.training.world_fit import fit_in, fit_key, has_world, logged
from rrl.world.imagine import Imagination
from rrl.world.log import draw
from rrl.world.objective import CONSTRAINT, Objective
from rrl.world.stored import load_world

SEED_OFFSET = 1_000_003  # so that the judge shares no folds, members or batches with a run's own world
CLONE_UPDATES, CLONE_EPOCHS = 2_000, 50
STRETCHES, MANY_EPISODES, EPISODE_STEPS, STRETCH_STEPS = 48, 30, 1_000, 432
SELF_CHECK = 0.15, 0.15  # the imagined baseline may miss by this share of its mean reward, or of the rewards' spread
MAX_DISTANCE = 2.25  # from the clone, as a multiple of the logged actions' own, in a world that is distrusted
MIN_DISTRUST, FAR, ENOUGH_FAR = 0.25, 0.5, 0.05
OPTIMISM, DISTRUSTED_OPTIMISM = 0.15, 0.3  # the share of a gain that a world may have made up
MOVED = 0.02  # of an action's range
OUTSIDE_SHARE, OUTSIDE_MARGIN = 0.25, 0.1  # of the steps that may lie outside the log's range by this share of it


class Judged(NamedTuple):
    entry: dict[str, Any]
    played: Played | None = None  # from the start that `gain` describes
    baseline: Played | None = None


class WorldJudge:
    def __init__(self, folder: Path, config: Config, task: Task) -> None:
        """The world and the baseline's clone are kept in `folder`, and used again for the same data and task."""
        assert task.dataset
        config = config.with_values({"seed": (config.seed + SEED_OFFSET) % 2**63})
        self.task = task = replace(task, spec=replace(task.spec, observe=None))  # the judge may see all that was logged
        assert task.dataset
        self.dataset = task.dataset
        self.folder, log = folder / f"world-{fit_key(config, task.dataset, task.spec)}", logged(task)
        self.world = load_world(self.folder) if has_world(self.folder) else fit_in(self.folder, config, task, log)
        model = self.world.model.to(task.device)
        self.objective = Objective(config.env, task.spec, model.layout.known)
        with seeded(task.device, config.seed):
            clone = self._clone(config)
        self.arena = arena = Arena(Imagination(model, log, self.objective), clone)
        with seeded(task.device, config.seed):
            self.stretches = self._choose_stretches()
        residuals = [arena.residuals(stretches) for stretches in self.stretches]
        in_charge = [log.baseline[log.around(it.frames, 0, it.steps)][..., None] for it in self.stretches]
        self.baselines = [
            arena.play(arena.clone, it, own * rows)
            for it, own, rows in zip(self.stretches, residuals, in_charge, strict=True)
        ]
        # The check replays manual moves too, since the logged rewards include what followed them.
        as_logged = (
            self.baselines[0] if in_charge[0].all() else arena.play(arena.clone, self.stretches[0], residuals[0])
        )
        frames = log.around(self.stretches[0].frames, 0, self.stretches[0].steps)
        is_real = frames == frames[:, :1] + torch.arange(frames.shape[1], device=frames.device)
        is_real &= (frames < log.last[frames]) | log.terminated[frames]
        counted = torch.ones_like(is_real) if model.layout.learns_ends else is_real
        self.logged_reward = float(
            (log.rewards[frames].where(is_real, arena.imagination.after_end) * counted).sum() / counted.sum()
        )
        self.imagined_reward = float((as_logged.rewards.mean(0) * counted).sum() / counted.sum())
        errors = (residuals[0] / arena.unit)[is_real & in_charge[0][..., 0]]
        self.clone_error, self.explored = (
            float(errors.square().mean()),
            float((errors.abs() > FAR).float().mean()) >= ENOUGH_FAR,
        )

    def _clone(self, config: Config) -> Policy:
        task, dataset = self.task, self.task.dataset
        assert dataset
        path = self.folder / f"baseline-{fit_key(config, dataset, task.spec, config.env.baseline)}.pt"
        if not path.exists():
            model = ModelConfig(name="lstm", hidden_size=64, head_sizes=[128, 128], previous_action=False)
            algo, scales = (
                BCConfig(name="bc", actor_lr=2e-3, memory_lr_scale=1.0),
                measure_scales(dataset.episodes, task.spec),
            )
            learner = make_learner(task.spec, scales, model, algo, task.device)
            replay = ReplayBuffer(dataset.episodes, task.spec, 8, 8, task.device)
            replay.supervised = (
                None if dataset.baseline is None else torch.as_tensor(dataset.baseline, device=task.device)
            )
            updates = min(CLONE_UPDATES, 1 + CLONE_EPOCHS * len(dataset.episodes.rewards) // 256)
            update = Traced(learner.update, task.device.type == "cpu")
            for _ in trange(updates, desc="Cloning the baseline", unit="update", leave=False, disable=None):
                check_stop()
                update(replay.sample(32))
            learner.policy().save(path)
        return load_policy(path)

    def _choose_stretches(self) -> list[Stretches]:
        """From an empty memory, and then warmed up. A log of many episodes is played from their starts."""
        log = self.arena.log
        firsts, length = log.first[log.steps()].unique(), log.typical_length
        self.episodic = len(firsts) >= MANY_EPISODES
        if not self.episodic:
            steps = max(1, min(STRETCH_STEPS, length // 2))
            frames = log.steps(min(WARM_UP, length // 4), steps)
            frames = frames[(torch.arange(STRETCHES, device=frames.device) * 2 + 1) * len(frames) // (2 * STRETCHES)]
            return [Stretches(frames, steps, False), Stretches(frames, steps, True)]
        steps, lead = min(EPISODE_STEPS, length), min(WARM_UP, length // 4)
        if not self.world.model.layout.learns_ends:
            firsts = firsts[log.last[firsts] - firsts >= steps]
        starts = firsts[
            torch.randperm(len(firsts), device=firsts.device)[
                : min(4 * STRETCHES, STRETCHES * STRETCH_STEPS // steps + 8)
            ]
        ]
        later = draw(log.steps(lead, max(1, min(STRETCH_STEPS, length) // 2)), STRETCHES)
        return [Stretches(starts, steps, False), Stretches(later, max(1, min(STRETCH_STEPS, length) // 2), True)]

    @property
    def self_check(self) -> dict[str, Any]:
        spread = float(self.world.model.reward_scale[1])
        allowed = max(SELF_CHECK[0] * abs(self.logged_reward), SELF_CHECK[1] * spread)
        found = {"logged_reward": self.logged_reward, "imagined_reward": self.imagined_reward}
        return found | {"passed": abs(self.imagined_reward - self.logged_reward) <= allowed}

    def judge(self, policy: Policy) -> Judged:
        player = Player(policy, self.task.spec, self.task.device)
        played = [self.arena.play(player, stretches) for stretches in self.stretches]
        estimates = [self._estimate(ours, theirs) for ours, theirs in zip(played, self.baselines, strict=True)]
        main = 0 if self.episodic or estimates[0].gain <= estimates[1].gain else 1
        shares = [[it.broken.mean((0, 1)).tolist() for it in pair] for pair in zip(played, self.baselines, strict=True)]
        constraints = {}
        for at, name in enumerate(self.objective.constraints):
            ours, theirs = max(((ours[at], theirs[at]) for ours, theirs in shares), key=lambda pair: pair[0] - pair[1])
            constraints[name] = {"broken": ours, "broken_by_baseline": theirs}
        for name in (key.removeprefix(CONSTRAINT) for key in self.objective.ignored):
            constraints[name] = {"broken": None, "broken_by_baseline": float(self.dataset.broken[name].mean())}
        ours, theirs = (1 - float(it.reached[..., -1].mean()) for it in (played[main], self.baselines[main]))
        ends = {"ends": {"policy": ours, "baseline": theirs}} if self.world.model.layout.learns_ends else {}
        outside = self._outside_shares(played[main])
        doubt = self._doubt(
            estimates[main], max(it.distance for it in played), outside, self._moved(played[main], main)
        )
        entry = judge(estimates[main], doubt, constraints, estimates[1].interval[1] < 0)
        if self.arena.imagination.after_end and is_broken_more_often(ours, theirs) and entry["verdict"] != "unknown":
            entry |= {
                "verdict": "worse",
                "reason": f"It ends {ours:.0%} of the episodes early, and the controller {theirs:.0%}.",
            }
        starts = {"gain_cold": estimates[0].gain, "gain_warm": estimates[1].gain, "outside_data": outside}
        distance = played[main].distance / max(self.clone_error, 1e-12)
        return Judged(entry | starts | ends | {"distance": distance}, played[main], self.baselines[main])

    def _moved(self, played: Played, start: int) -> list[str]:
        """The actions whose effect the log does not show, and which the policy sets otherwise than the baseline."""
        ours, theirs = (it.actions.flatten(0, 2) for it in (played, self.baselines[start]))
        spans = np.subtract(self.task.spec.amounts.high, self.task.spec.amounts.low)
        is_moved = (
            np.array((ours - theirs).abs().mean(0).tolist()) > 2 * np.array(theirs.std(0).tolist()) + MOVED * spans
        )
        names = np.compress(is_moved, self.world.model.layout.action_names).tolist()
        return [name for name in names if name in self.world.report["unclear_actions"]]

    def _estimate(self, ours: Played, theirs: Played) -> Estimate:
        gains = (ours.rewards - theirs.rewards).mean(-1)
        # Linear members are draws from the fit's uncertainty. Networks are separate estimates, whose mean is used.
        between_members = gains.mean(1).var() / (len(gains) if self.world.model.architecture.recurrent else 1)
        gain, error = (
            float(gains.mean()),
            float((between_members + gains.mean(0).var().nan_to_num() / gains.shape[1]).sqrt()),
        )
        # Members that were fitted alike are wrong together, which their spread does not show.
        shared = (OPTIMISM + (DISTRUSTED_OPTIMISM - OPTIMISM) * self.world.report["distrust"]) * abs(gain)
        bias = self.imagined_reward - self.logged_reward
        if self.world.model.architecture.recurrent:
            shared = max(shared, extrapolation_error(bias, ours.distance / max(self.clone_error, 1e-12)))
        scale = max(abs(float(theirs.rewards.mean())), 0.1 * float(self.world.model.reward_scale[1]))
        return Estimate(gain, 2 * error + shared, scale, error, bias)

    def _outside_shares(self, played: Played) -> dict[str, float]:
        """For each learned entry, the share of the steps in which it lies well outside the log's range."""
        model = self.world.model
        count, entries = model.outputs, list(model.layout.learned)
        values = (played.observations[:, :, -played.reached.shape[-1] :, entries] - model.mean[:count]) / model.std[
            :count
        ]
        slack = OUTSIDE_MARGIN * (model.high - model.low)
        outside: Tensor = ((values < model.low - slack) | (values > model.high + slack)) * played.reached[..., None]
        shares = (outside.sum((0, 1, 2)) / played.reached.sum()).tolist()
        return {model.layout.names[entry]: share for entry, share in zip(entries, shares, strict=True)}

    def _doubt(self, estimate: Estimate, distance: float, outside: dict[str, float], moved: list[str]) -> str | None:
        """Why the estimate cannot be trusted, with the data that would settle it."""
        report, spec, dataset = self.world.report, self.task.spec, self.dataset
        steps, actions = len(dataset.episodes.rewards), dataset.episodes.actions
        vary = "log some steps in it, made by hand or by changing the set point"
        if not np.ptp(actions.reshape(steps, -1), axis=0).any():
            return f"The action never varies in the log, so its effect is unknown; {vary}."
        if steps < ENOUGH_STEPS:
            return too_short(steps)
        if moved or len(unclear := report["unclear_actions"]) == spec.actions.size:
            return f"The log varies {format_names(moved or unclear)} too little to show its effect; {vary}."
        if not self.self_check["passed"]:
            found = "The world gives the controller {imagined_reward:.3g} a step, but it earned {logged_reward:.3g}"
            found = found.format(**self.self_check)
            return f"{found}; a longer log, or further readings of what drives the plant, would settle it."
        if estimate.interval[1] < 0:  # a world flatters a policy that leaves the data, and seldom wrongs it
            return None
        trial = "a short trial of this policy under supervision, added to the log, would settle it"
        if report["distrust"] > MIN_DISTRUST and not self.explored and distance > MAX_DISTANCE * self.clone_error:
            return f"Its actions are far from the controller's, where the world cannot be trusted; {trial}."
        if report["kind"] == "linear" and (
            beyond := [name for name, share in outside.items() if share > OUTSIDE_SHARE]
        ):
            return f"It takes {format_names(beyond)} outside the range of the log; {trial}."
        if self.objective.ignored:
            problem = f"The world cannot compute {format_names(self.objective.ignored)}"
            return f"{problem}; make the columns that it reads observations."
        return None
