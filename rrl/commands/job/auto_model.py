"""`model=auto`: chooses the memory, the slices and the discount from the span of history that the data shows."""

from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

from rrl.commands.survey.memory_span import Span, measure_memory
from rrl.config import Config, TaskInfo, dotted
from rrl.config.compose import Composer
from rrl.core import print_note, warn
from rrl.registry import MEMORIES
from rrl.runtime import compute_context, pick_device
from rrl.training import Task

DEFAULT_REACH, LSTM_REACH = 8, 16  # steps of history that an LSTM learns from the default slices, and from longer ones
SHORT_EPISODE, WHOLE_FACTOR = 64, 4  # an episode is used whole if it has at most these steps, or this many spans
ROWS, WIDTH = 8, 32  # for long rows
# A small task's run on long rows. A small log gets fewer updates, since the memory would learn its noise by heart.
EPOCHS, USUAL_UPDATES, MOST_UPDATES, FEWEST_UPDATES, STEPS_PER_UPDATE = 60, 1_500, 10_000, 300, 6


def choose_model(config: Config, task: Task, typed: Collection[str]) -> Config:
    """The `config` with a real memory. A value that the user gave stays."""
    span = None if config.train.memory_steps is None else Span(config.train.memory_steps, {})
    if not span and task.dataset and not config.algo.needs_world:
        with compute_context(pick_device("cpu"), 1, config.seed):
            span = measure_memory(task.dataset.episodes, task.spec)[1]
    automatic = config.algo.auto(task.info(), config)
    gamma = automatic["algo.gamma"] if config.algo.gamma is None else config.algo.gamma
    name, values, reason = choice_for(span, task.info(), gamma)
    if "train.burn_in" in values and name == "lstm":  # an algorithm may want a longer one
        values["train.burn_in"] = max(values["train.burn_in"], automatic.get("train.burn_in", 0))
    config = replace(config, model=MEMORIES.get(name).config(**asdict(config.model) | {"name": name}))
    given, defaults = dotted(asdict(config)), dotted(Composer().compose({"algo": config.algo.name}))
    values = {key: it for key, it in values.items() if key not in typed and given[key] in (None, defaults.get(key))}
    chosen = " ".join(f"{key}={value}" for key, value in ({"model": name} | values).items())
    print_note(f"model=auto chose {chosen}, because {reason}. {span.note if span else ''}".strip())
    return config.with_values(values | {"train.memory_steps": span and span.steps})


def warn_of_short_slices(config: Config) -> None:
    train, span = config.train, config.train.memory_steps or 0
    problem = f"The history matters for {span:,} steps, but"
    if span > 1.5 * (reach := config.model.reach):
        warn(f"{problem} model={config.model.name} sees at most {reach:,} steps back with these model.* keys.")
    elif train.slice_steps and span > 1.5 * (frames := train.burn_in + train.slice_steps):
        remedy = "model=auto chooses longer ones, unless you give train.seq_len or train.burn_in."
        warn(f"{problem} the memory learns from slices of {frames}. {remedy}")


def choice_for(span: Span | None, task: TaskInfo, gamma: float) -> tuple[str, dict[str, Any], str]:
    """The memory's name, values by dotted key, and the reason."""
    if span is None:
        return "lstm", {}, "it is the default, and no span was measured"
    steps, reason = span.steps, f"the history helps for {span.steps:,} step{'s' * (span.steps != 1)} back"
    values: dict[str, Any] = {"model.previous_action": True} if span.needs_actions else {}
    if steps <= DEFAULT_REACH:
        return "lstm", values, f"{reason}, which the default slices cover"
    if span.is_an_actions_delay and gamma < (needed := round(1 - 0.5 / steps, 2 + len(str(steps)))):
        values["algo.gamma"], reason = needed, f"{reason}, and an action takes that long to have its effect"
    if task.longest_logged <= max(SHORT_EPISODE, WHOLE_FACTOR * steps):
        values["train.seq_len"], row = "episode", task.longest_logged
    elif steps <= LSTM_REACH:
        return "lstm", values | {"train.burn_in": steps}, reason
    else:
        values, row = values | {"train.seq_len": steps, "train.burn_in": steps, "train.batch_size": ROWS}, steps
    logged = task.logged_steps
    updates = min(max(EPOCHS * logged // (ROWS * row), USUAL_UPDATES), MOST_UPDATES, logged // STEPS_PER_UPDATE)
    values["model.hidden_size"] = task.count_by_size(WIDTH, 2 * WIDTH, 4 * WIDTH, step=16)
    values["train.steps"] = max(round(round(updates * task.by_size(1, 2, 10)), -2), FEWEST_UPDATES)
    return "mingru", values, reason
