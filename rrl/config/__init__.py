"""From arguments to a frozen `Config` in one pass: compose, check, and resolve once the data is open."""

from rrl.config.fields import Settings, dotted, setting
from rrl.config.schema import (
    COLUMN_ROLES,
    FQE_READINGS,
    AlgoConfig,
    Config,
    EnvConfig,
    ModelConfig,
    OnlineConfig,
    TaskInfo,
    TrainConfig,
    as_list,
)
