"""From arguments to a frozen `Config` in one pass: compose, check, and resolve once the data is open."""

from rrl.config.env import COLUMN_ROLES, EnvConfig, LimitsConfig, MissingConfig
from rrl.config.fields import Settings, as_list, dotted, setting
from rrl.config.schema import FQE_READINGS, AlgoConfig, Config, ModelConfig, OnlineConfig, TaskInfo, TrainConfig
