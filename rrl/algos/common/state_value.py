"""The critic that values what follows a simulated rollout."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from rrl.nn import mlp
from rrl.sim.log import spread
from rrl.sim.model import SAMPLE
from rrl.sim.plant import Plant
from rrl.sim.simulate import Scenarios, Trajectory


class Summary:
    """A simulated state for a critic: the mean frame and action in bins of lags that double, and the model's memory."""

    def __init__(self, plant: Plant) -> None:
        model, log, lags = plant.model, plant.log, max(plant.model.lags, 2)
        self.bins = list(pairwise([0, *(2**power for power in range((lags - 1).bit_length())), lags]))
        self.seen, steps = (
            plant.spec.of_entries(sorted(model.known - set(plant.spec.actuator))),
            spread(log.steps(), SAMPLE),
        )
        frames = torch.as_tensor(self.seen.prepare(log.observations[log.around(steps, 0, 2)]))
        self.mean, self.std = frames.mean((0, 1)), frames.std((0, 1)).where(frames.std((0, 1)) > 0, 1)
        change_std = (frames.diff(dim=1).square().mean((0, 1)).sqrt() / self.std).clamp(min=0.01)
        self.change_std = pad(change_std, (0, plant.spec.actions.size), value=1.0)
        memory = model.memory(Scenarios.at(plant, steps[:1], torch.zeros_like(steps[:1])).state)
        self.size = len(self.bins) * len(self.change_std) + (0 if memory is None else memory.shape[1])
        plant.history = max(plant.history, lags - 1)

    def __call__(self, played: Trajectory) -> Tensor:
        """`[B, T + 1, size]`: before each step, and after the last."""
        frames = (torch.as_tensor(self.seen.prepare(played.observations)) - self.mean) / self.std
        sums, count = pad(torch.cat([frames, played.actions], -1).cumsum(1), (0, 0, 1, 0)), played.rewards.shape[1] + 1
        earlier = {lag: sums[:, -count - lag :][:, :count] for pair in self.bins for lag in pair}
        means = [(earlier[new] - earlier[old]) / (old - new) for new, old in self.bins]
        means[1] = (means[0] - means[1]) / self.change_std  # a velocity is a small difference, so it is scaled up
        return torch.cat(means if played.memories is None else [*means, played.memories], -1)

    def new_critic(self) -> nn.Sequential:
        critic = mlp(self.size, [128, 128], 1, normalise=True).to(self.mean.device)
        nn.init.zeros_(critic[-1].get_parameter("weight"))
        return critic
