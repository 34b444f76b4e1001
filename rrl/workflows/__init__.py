"""From settings to a running job: opening the data, starting and resuming runs, and the text that they print."""

from rrl.workflows.init_from import with_inherited
from rrl.workflows.inputs import open_data, optional_simulator
from rrl.workflows.start import check_settings, resume
from rrl.workflows.stored_run import logged_task, open_run, simulator_task
