"""Fits a side model, such as a world's network, by a fixed number of gradient steps."""

from collections.abc import Callable

from torch import Tensor, nn
from tqdm import trange

from rrl.core import DivergedError
from rrl.runtime import check_stop
from rrl.runtime.adam import Adam
from rrl.runtime.trace import Traced

LEARNING_RATE, WEIGHT_DECAY, RAMP_SHARE = 3e-3, 0.02, 0.05


def optimizer_for(network: nn.Module) -> Adam:
    return Adam([(network.parameters(), LEARNING_RATE)], WEIGHT_DECAY)


def clipped_step(optimizer: Adam, loss: Tensor) -> None:
    """A gradient through many steps is sometimes huge, so its length is limited."""
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.parameters)
    nn.utils.clip_grad_norm_(optimizer.parameters, 1.0)
    for gradient in (it.grad for it in optimizer.parameters if it.grad is not None):
        gradient.nan_to_num_(0)  # one that overflowed
    optimizer.step()


def fit(
    network: nn.Module,
    loss: Callable[[], Tensor],
    updates: int,
    title: str,
    optimizer: Adam | None = None,
    done: int = 0,
    before_update: Callable[[int], None] = lambda _: None,
) -> None:
    """The learning rate rises briefly, and then falls to zero. `loss` draws its own batch, and must be traceable."""
    optimizer = optimizer or optimizer_for(network)
    step = Traced(lambda: clipped_step(optimizer, loss()), optimizer.parameters[0].is_cpu)
    for update in trange(done, updates, initial=done, total=updates, desc=title, leave=False, disable=None):
        before_update(update)
        check_stop()
        optimizer.set_learning_rate(LEARNING_RATE * min((update + 1) / (RAMP_SHARE * updates), 1 - update / updates))
        step()
    require_finite(network, title)


def require_finite(network: nn.Module, title: str) -> None:
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise DivergedError(f"{title} diverged. Check the log for extreme values with rrl inspect.")
