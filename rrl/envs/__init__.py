"""Creates and steps simulators (Gymnasium environments), and provides the T-maze task."""

from rrl.envs.make import SimulatorMissing, make_env, time_limit, try_one_step
from rrl.envs.spaces import as_action, copy_observation, leaf_spaces, unflatten, zero_observation
from rrl.envs.workers import call_simulators, open_simulators, simulators
