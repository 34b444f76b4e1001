"""Runs a policy in simulators: for evaluation, online data collection, recording a data set, and videos."""

from rrl.play.collector import Collector
from rrl.play.player import Player, episode_seeds, play, rollout, step_limit
from rrl.play.recording import record_episodes
