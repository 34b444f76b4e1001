"""Simulators, and scripted behaviour for the generated data sets."""

from rrl.envs.make import SimulatorMissing, make_env, time_limit, try_one_step
from rrl.envs.spaces import (
    NUMERIC_SPACES,
    as_action,
    copy_observation,
    is_text_space,
    label_ranges,
    leaf_spaces,
    unflatten,
    zero_observation,
)
from rrl.envs.workers import call_simulators, open_simulators, simulators
