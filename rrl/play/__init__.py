"""Playing a policy in simulators: to evaluate it, to gather experience, to record a data set, and to film it."""

from rrl.play.collector import Collector
from rrl.play.player import Player, episode_seeds, play, rollout, step_limit
from rrl.play.recording import record_episodes
