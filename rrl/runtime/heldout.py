"""With no simulator, a run is watched on steps that it does not learn from."""

import torch

from rrl.algos import Learner
from rrl.data.replay import Replay
from rrl.losses.masked import masked_mean, masked_mse
from rrl.nn.heads import greedy_action
from rrl.runtime.updater import delivered

BATCHES = 16


@torch.no_grad()
def heldout_errors(learner: Learner, replay: Replay, rows: int, device: torch.device) -> dict[str, float]:
    """Always on the same batches, and without moving training's random numbers."""
    figures, actor = [], learner.explorer()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        for _ in range(BATCHES):
            batch, spec = delivered(replay.sample(rows), device), actor.encoder.spec
            output = actor(batch)[:, :-1]
            if spec.discrete:
                other = spec.choices.pick(output, lambda q: q.argmax(-1)) != batch.actions
                action_error = masked_mean(other.reshape(*batch.mask.shape, -1).float().mean(-1), batch.mask)
            else:
                action_error = masked_mse(greedy_action(output), batch.actions, batch.mask)
            figures.append(learner.losses(batch)[0] | {"action_error": action_error})
    names = [name for name in ("td_loss", "action_error") if name in figures[0]]
    return {f"heldout_{name}": float(torch.stack([row[name] for row in figures]).mean()) for name in names}
