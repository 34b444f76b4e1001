"""From rows to episodes, and from episodes and simulators to a `Spec`."""

from rrl.data.prepare.ends import to_episodes
from rrl.data.prepare.infer_spec import choices_of, infer_frames, require_data_fits, require_fit
from rrl.data.prepare.rows import Rows, RowSources, episode_end_warnings, find_episodes
