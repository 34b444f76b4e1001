"""No memory: the baseline that shows what a memory adds."""

from dataclasses import dataclass

from torch import Tensor, nn

from rrl.config import ModelConfig, setting
from rrl.nn import Memory, register_memory


@dataclass(frozen=True, kw_only=True)
class MLPConfig(ModelConfig):
    has_memory = False
    num_layers: int = setting(1, at_least=0)
    differences: bool = False
    previous_action: bool = setting(False, auto=True)


class MLP(Memory):
    """Dense layers on each frame alone, in place of recurrent ones. With no layers it outputs nothing."""

    def __init__(self, input_size: int, config: MLPConfig) -> None:
        super().__init__((0,), config.hidden_size if config.num_layers else 0)
        self.layers = nn.Sequential()
        for layer in range(config.num_layers):
            self.layers.extend([nn.Linear(self.output_size if layer else input_size, self.output_size), nn.ReLU()])

    def forward(self, x: Tensor, carry: Tensor, first: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return (self.layers(x) if self.layers else x[..., :0]), carry


register_memory("mlp", MLP, MLPConfig)
