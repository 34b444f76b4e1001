"""The interface of a policy's head for continuous actions, which `model.actor` names. Each file here defines one."""

from torch import Tensor, nn

from rrl.core import UserError
from rrl.data import Batch, Scalars
from rrl.losses import masked_mean
from rrl.registry import ACTORS


class ActorHead(nn.Module):
    """A subclass is built from `(feature_size, spec, model, **model.actor_args)`.

    Its `forward` maps features `[..., F]` to an `output` `[..., O]` of its own design, which the other methods read.
    Actions are `[..., A]` within ±1.
    """

    state_size = 0  # numbers that `step` keeps in the carry. They are zeros at an episode's start

    def act(self, output: Tensor) -> Tensor:
        """The deterministic action."""
        raise self._lacks("act")

    def sample(self, output: Tensor, count: int) -> tuple[Tensor, Tensor | None]:
        """Actions `[..., count, A]`, and their log-densities `[..., count]`, or None if it has none."""
        raise self._lacks("sample")

    def log_prob(self, output: Tensor, actions: Tensor) -> Tensor:
        """`[...]`: the log-density of logged `actions`."""
        raise self._lacks("log_prob")

    def losses(self, output: Tensor, batch: Batch, weights: Tensor | float = 1.0) -> Scalars:
        """The terms that fit `output` `[B, T, O]` to the batch's actions, with `weights` `[B, T]`.

        One is `imitation_loss`. For `cql` and `td3_bc` it should be on the scale of a mean squared error.
        """
        return {"imitation_loss": masked_mean(-weights * self.log_prob(output, batch.actions), batch.mask)}

    def step(self, output: Tensor, state: Tensor, sampled: bool) -> tuple[Tensor, Tensor]:
        """A deployed policy's action and its next `state` `[..., state_size]`. Use masks and no `if` on a tensor."""
        return self.sample(output, 1)[0].squeeze(-2) if sampled else self.act(output), state

    def _lacks(self, method: str) -> UserError:
        return UserError(f"This needs the actor's {method} method, which {type(self).__name__} does not define.")


def register_actor(name: str, head: type[ActorHead]) -> None:
    """Make `model.actor=name` available."""
    ACTORS.add(name, head, head.__module__)
