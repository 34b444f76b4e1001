"""Replay buffers, which draw batches of slices from episodes."""

from rrl.data.replay.logged import ReplayBuffer, Slices
from rrl.data.replay.ring import RingBuffer, frame_bytes
