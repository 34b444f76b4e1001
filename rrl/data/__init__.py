"""Loads data sets as episodes, and samples training batches from them."""

from rrl.data.actions import Actions, ContinuousActions, DiscreteActions, MultiDiscreteActions
from rrl.data.blocks import (
    BLOCK_VALUES,
    GrowingArray,
    Table,
    convert_rows,
    narrowed,
    require_memory,
    row_blocks,
    storage_dtype,
)
from rrl.data.episodes import Dataset, Episodes, ScoreScale
from rrl.data.moves import encode_actions, logged_moves
from rrl.data.scales import (
    Scales,
    measure_origin,
    measure_ranges,
    measure_scales,
    measure_stuck_limits,
    measure_unseen_actions,
)
from rrl.data.spec import Batch, Carry, Frames, Scalars, Spec, channels_first
from rrl.data.table_columns import TableColumns
