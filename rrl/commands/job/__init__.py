"""From settings to a running job: opening the data, starting and resuming runs, and the text that they print."""

from rrl.commands.job.init_from import with_inherited
from rrl.commands.job.inputs import open_data, optional_simulator
from rrl.commands.job.start import check_settings, resume
from rrl.commands.job.stored_run import logged_task, open_run, simulator_task
