"""From rows to episodes, and from episodes and simulators to a `Spec`."""

from rrl.data.prepare.alignment import check_alignment
from rrl.data.prepare.ends import to_episodes
from rrl.data.prepare.formulas import FormulaColumn, simulator_reward, with_formulas
from rrl.data.prepare.infer_actions import choices_of
from rrl.data.prepare.infer_spec import infer_frames, observation_indices, require_data_fits, require_fit
from rrl.data.prepare.rows import Rows, RowSources, episode_end_warnings, find_episodes
from rrl.data.prepare.table import FLAGS, RowTable
