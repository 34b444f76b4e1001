"""Runs a policy in simulators: for evaluation, online data collection, recording a data set, and videos."""

from rrl.training.play.collector import Collector
from rrl.training.play.player import Player, episode_seeds, play, rollout, step_limit
from rrl.training.play.recording import record_episodes
