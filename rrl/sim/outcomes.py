"""Learns the reward and true ends for a model that predicts only readings."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from rrl.nn import INPUT_LIMIT, mlp
from rrl.nn.fitting import fit
from rrl.sim.log import Log, draw
from rrl.sim.model import WorldModel

WIDTHS, ROWS, INPUT_COST = (64, 64), 256, 0.01


class OutcomeModel(nn.Module):
    """The reward also reads the step's result. From the action alone it would learn what the action reveals."""

    def __init__(self, model: WorldModel) -> None:
        super().__init__()
        before = 2 * (model.inputs + model.spec.actions.size)
        self.reward, self.end = mlp(before + model.inputs, WIDTHS, 1), mlp(before, WIDTHS, 1)

    def forward(self, model: WorldModel, observations: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Standardised rewards and the logits of an end `[B, T]`, from `[B, T + 2, ...]` frames and their actions."""
        frames = model.standardize(observations)
        changes = (frames.diff(dim=1) / model.change_std).clamp(-INPUT_LIMIT, INPUT_LIMIT)
        before = torch.cat([frames[:, 1:-1], changes[:, :-1], actions[:, 1:-1], actions[:, 2:]], -1)
        return self.reward(torch.cat([before, changes[:, 1:]], -1))[..., 0], self.end(before)[..., 0]

    def learn(self, model: WorldModel, log: Log, updates: int) -> None:
        steps = log.frames[(log.frames < log.last) | log.terminated]
        ends = steps[log.terminated[steps]] if log.terminated.any() else steps
        # Ends may be rare, so each batch has some. Their weights undo that, so that the probabilities stay true.
        share, extra = len(ends) / len(steps), ROWS // 16
        self.end[-1].get_parameter("bias").data.fill_(torch.tensor(share).logit(1e-6))

        def loss() -> Tensor:
            frames = torch.cat([draw(steps, ROWS), draw(ends, extra)])
            around, ended = log.around(frames, -1, 2), log.terminated[frames].float()
            actions = torch.cat([log.actions[around[:, :2]], log.actions[frames + 1, None]], 1)
            rewards, logits = self(model, log.observations[around], actions)
            errors = (rewards[:, 0] - (log.rewards[frames] - model.reward_scale[0]) / model.reward_scale[1]).square()
            weights = 1 / (1 + ended * extra / (ROWS * share))
            surprise = binary_cross_entropy_with_logits(logits[:, 0], ended, weights) / share**0.5
            # A few ends could be told apart by any input's noise, so each input that the model uses has a cost.
            surprise = surprise + INPUT_COST * self.end[0].get_parameter("weight").norm(dim=0).sum()
            return model.roles.learns_reward * errors[:ROWS].mean() + model.roles.learns_ends * surprise

        fit(self, loss, updates, "Fitting the reward and the ends")
