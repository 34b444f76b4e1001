"""Memories, the history encoder and the heads on top of it."""

from rrl.nn.actors import ActorHead, register_actor
from rrl.nn.encoder import INPUT_LIMIT, HistoryEncoder, OneHot, encoders_in
from rrl.nn.heads import action_std, greedy_action, mlp, no_autocast, only_allowed, sample_actions
from rrl.nn.memory import Memory, TorchRNN, register_memory
from rrl.nn.networks import Actor, Critic, PureNetwork, QNetwork, best_action, encode
