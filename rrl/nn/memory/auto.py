"""`model=auto` is an LSTM until `rrl.commands.job.auto_model` has chosen a memory from the data."""

from rrl.nn import register_memory
from rrl.nn.memory.lstm import LSTM


class Auto(LSTM):
    """No run stores this name."""


register_memory("auto", Auto)
