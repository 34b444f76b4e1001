"""What a run writes: its folder, its curves and its trackers."""

from rrl.runs.folder import NOT_EVALUATED, MetricsLog, RunFolder, data_return, final_metrics
from rrl.runs.trackers import Tracker
