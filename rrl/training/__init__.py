"""The training loop, and what feeds and evaluates it."""

from rrl.training.evaluator import Evaluator, Method
from rrl.training.loop import Loop
from rrl.training.sources import make_source
from rrl.training.task import Task
from rrl.training.updater import pick_precision, require_gpu_for, to_device
