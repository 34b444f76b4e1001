"""Transfer functions on top of the log's own disturbances: y = y_log + G(q) (u - u_log).

Whatever its G, every member reproduces the log under the logged actions. So the members differ only in what the log
leaves open, which is the effect of acting otherwise.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad

from rrl.data import Carry, Spec
from rrl.sim.log import Log
from rrl.sim.model import Outputs, WorldModel
from rrl.task.margins import MARGINS
from rrl.task.roles import Roles
from rrl.world.instrumental import LONGEST_DELAY, RESPONSE_STEPS, OutputFit, increments

DRAWS = 8  # members without a margin: the best fit, and refits on resampled errors


class Transfer(WorldModel):
    """Its noise is the reference, y_log and u_log. Where only an expectation is wanted, y_log is a forecast."""

    replays_disturbances = True
    members, margins, lags = DRAWS + len(MARGINS), len(MARGINS), LONGEST_DELAY
    poles: Tensor  # [E, Y, A, 2]
    taps: Tensor  # [E, Y, A, taps], the latest action first
    response: Tensor  # [Y, A, RESPONSE_STEPS]: the best fit's `increments`
    own: Tensor  # [Y, lags]: this and the rest are the disturbances' model, as in `OutputFit`
    exogenous: Tensor  # [Y, W, lags]
    drift: Tensor  # [Y]
    mean_action: Tensor  # [A]

    def __init__(self, spec: Spec, roles: Roles, taps: int, own: int, columns: int, exogenous: int) -> None:
        super().__init__(spec, roles, taps=taps, own=own, columns=columns, exogenous=exogenous)
        count, size = self.outputs, spec.actions.size
        shapes = {"poles": (self.members, count, size, 2), "taps": (self.members, count, size, taps)}
        shapes |= {"response": (count, size, RESPONSE_STEPS), "exogenous": (count, columns, exogenous)}  # type: ignore[dict-item]
        for name, shape in (shapes | {"own": (count, own), "drift": (count,), "mean_action": (size,)}).items():
            self.register_buffer(name, torch.zeros(shape))

    @staticmethod
    def of(scales: WorldModel, fits: list[OutputFit], mean_action: Tensor) -> "Transfer":
        """Each of `fits` has all members, of which the last get their margins here."""
        poles, taps = (np.stack([fit[at] for fit in fits], 1) for at in (0, 1))
        response = [[increments(*pair) for pair in zip(fit.poles[0], fit.taps[0], strict=True)] for fit in fits]
        taps = np.pad(taps, [(0, 0)] * 3 + [(0, max(margin.delay for margin in MARGINS))])
        for member, margin in enumerate(MARGINS, DRAWS):
            poles[member], taps[member] = poles[0], margin.gain * np.roll(taps[0], margin.delay, -1)
        taps = taps[..., : 1 + np.flatnonzero(taps.any((0, 1, 2))).max(initial=0)]
        model = Transfer(scales.spec, scales.roles, taps.shape[-1], len(fits[0].own), *fits[0].exogenous.shape)
        model.with_scales_of(scales)
        parts = {"poles": poles, "taps": taps, "response": response, "mean_action": mean_action.cpu().numpy()}
        for name, part in (parts | {key: [getattr(it, key) for it in fits] for key in OutputFit._fields[3:]}).items():
            model.get_buffer(name).copy_(torch.as_tensor(np.array(part)))
        return model

    def observe(self, log: Log, frames: Tensor, member: Tensor) -> Carry:
        """The state holds the latest deviations from the reference, of the actions and of each of their effects."""
        poles, taps = self.poles[member], self.taps[member]
        effects = {name: torch.zeros_like(poles[..., 0]) for name in ("effect", "earlier")}
        return effects | {"poles": poles, "taps": taps, "moves": torch.zeros_like(taps[:, 0])}

    def noise(self, log: Log, frames: Tensor, steps: int, expected: bool) -> Tensor:
        future = log.around(frames, 1, steps + 1)
        readings = self._forecast(log, frames, steps) if expected else self.standardize(log.observations[future])
        return torch.cat([readings[..., : self.outputs], log.actions[future]], -1)

    def step(self, state: Carry, action: Tensor, logged: Tensor, noise: Tensor) -> tuple[Carry, Outputs]:
        moves = torch.cat([(action - noise[:, self.outputs :])[..., None], state["moves"][..., :-1]], -1)
        effect = (state["taps"] * moves[:, None]).sum(-1)
        for pole, earlier in zip(state["poles"].unbind(-1), (state["effect"], state["earlier"]), strict=True):
            effect = torch.addcmul(effect, pole, earlier, value=-1)
        expected = noise[:, : self.outputs] + effect.sum(-1)
        after = state | {"moves": moves, "effect": effect, "earlier": state["effect"]}
        return after, Outputs(self.clip(expected), expected)

    def _forecast(self, log: Log, frames: Tensor, steps: int) -> Tensor:
        """`[B, steps, Y]` under the logged actions and exogenous inputs. It reads no learned entry after `frames`."""
        lags, count = self.own.shape[1], self.outputs
        actions = log.actions[log.around(frames, 2 - lags - RESPONSE_STEPS, steps + 1)] - self.mean_action
        caused = conv1d(actions.mT, self.response.flip(-1)).cumsum(-1)  # [B, Y, lags + steps]
        disturbance = self.standardize(log.observations[log.around(frames, 1 - lags, 1)])[..., :count].mT
        disturbance, drive = disturbance - caused[..., :lags], self.drift[:, None].expand(len(frames), -1, steps)
        if columns := self.exogenous.shape[1]:
            outside = self.standardize(log.observations[log.around(frames, 1 - self.exogenous.shape[2], steps)])
            drive = drive + conv1d(outside[..., count : count + columns].mT, self.exogenous.flip(-1))
        weights, disturbance = self.own.flip(-1), pad(disturbance, (0, steps))
        for step in range(steps):
            recent = disturbance[..., step : step + lags]
            disturbance[..., step + lags] = recent[..., -1] + (recent * weights).sum(-1) + drive[..., step]
        return (disturbance + caused)[..., lags:].mT
