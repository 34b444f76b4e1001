"""The settings that are left null for the data to choose. docs/configuration.md has the table."""

import copy
import math
from typing import Any

from rrl.app.schema import Config, Settings
from rrl.errors import require
from rrl.observations import named
from rrl.types import Spec

SECTIONS = ("algo", "model", "train", "eval", "env")
SMALL_TASK = 10  # numbers in an observation, hidden ones included, and an action together

# key: (small task, large task)
BY_SIZE = {
    "model.hidden_size": (64, 128),
    "model.head_sizes": ([64, 64], [256, 256]),
    "train.batch_size": (32, 64),
    "train.burn_in": (8, 8),
    "train.steps": (10_000, 100_000),
    "eval.every": (1_000, 5_000),
    "algo.actor_lr": (1e-3, 3e-4),
    "algo.critic_lr": (1e-3, 3e-4),
    "algo.memory_lr_scale": (1.0, 0.3),
    "algo.tau": (0.02, 0.01),
    "algo.penalty_weight": (0.03, 1.0),
}
FOR_CONTINUOUS = {"model.previous_action": False}
FOR_DISCRETE = {"model.previous_action": True, "algo.critic_lr": 3e-4, "algo.penalty_weight": 1.0}
# After a short burn-in the carry is unlike that of a long episode, and an argmax is sensitive to the difference.
FOR_DQN = {"train.burn_in": (32, 32), "algo.critic_lr": (1e-3, 3e-4), "train.steps": (20_000, 100_000)}
DEEPER = ([64, 64, 64], [256, 256, 256])  # ReBRAC's heads
N_STEP, LAMBDA_STEPS = 3, 16
WHOLE_EPISODES, MOST_BATCH_STEPS = 8, 1_000_000
HOLDOUT = 0.1
WIDE, SHORT = 128, 128  # units in a layer, and frames in a row
IMITATING = (3e-3, 1e-3)  # an offline actor's rate: a rough copy of one expert leaves its data, and does not come back
IMITATION = 0.4  # for each entry of an action: its loss is a mean over them, but Q pulls on each in full
FINE_TUNING = 0.1  # of the actor's rate: at the full one, a good policy now and then stumbles


def is_small(spec: Spec) -> bool:
    return sum(map(math.prod, named(spec.observation_shape).values())) + spec.actions.size <= SMALL_TASK


def imitation_for(spec: Spec | None) -> float:
    return round(IMITATION * (spec.actions.size if spec and not spec.discrete else 1), 6)


def fill(settings: Settings, spec: Spec | None) -> Settings:
    """A copy with the nulls chosen. With no `spec` yet, any valid choice serves to check the other keys."""
    filled = copy.deepcopy(settings)
    # A section that is no mapping is refused by the schema, which comes later.
    sections: Settings = {name: filled[name] if isinstance(filled.get(name), dict) else {} for name in SECTIONS}
    for path, value in _choices(sections, spec).items():
        section, key = path.split(".")
        if sections[section].get(key, "absent") is None:
            sections[section][key] = copy.copy(value)
    return filled


def _choices(sections: Settings, spec: Spec | None) -> dict[str, Any]:
    algo, train = sections["algo"], sections["train"]
    large = spec is not None and not is_small(spec)
    choices: dict[str, Any] = {key: pair[large] for key, pair in BY_SIZE.items()}
    choices |= FOR_DISCRETE if spec and spec.discrete else FOR_CONTINUOUS
    choices["algo.imitation"] = imitation_for(spec)
    if sections["env"].get("light"):
        choices |= {key: BY_SIZE[key][0] for key in ("model.hidden_size", "train.batch_size")}
    if algo.get("name") == "dqn":
        choices |= {key: pair[large] for key, pair in FOR_DQN.items()}
    if algo.get("name") == "td3_bc":
        choices["model.head_sizes"] = DEEPER[large]
    if train.get("init_from"):
        choices["algo.actor_lr"] *= FINE_TUNING
    elif algo.get("name") != "sac" and not (spec and spec.discrete):
        choices["algo.actor_lr"] = IMITATING[large]
    if train.get("seq_len") == "episode":
        choices["train.batch_size"] = WHOLE_EPISODES
        choices["algo.critic_lr"] = BY_SIZE["algo.critic_lr"][large]  # large batches need no slower discrete rate
    longest = train["seq_len"] if isinstance(train.get("seq_len"), int | float) else LAMBDA_STEPS
    # Logged actions are another policy's, so a longer return would pull Q towards that one's.
    n_step = 1 if sections["env"].get("dataset") else N_STEP
    return choices | {"algo.n_step": max(1, min(n_step, longest) if algo.get("td_lambda") is None else longest)}


def fit_episodes(config: Config, logged: int, played: int) -> None:
    """What depends on the longest episode of the data, and on the simulator's limit in an online run."""
    train, longest = config.train, max(logged, played)
    require(
        train.slice_steps or train.batch_size * logged <= MOST_BATCH_STEPS,
        f"{train.batch_size} whole episodes of up to {logged:,} steps exceed a batch's limit of {MOST_BATCH_STEPS:,}. "
        "Lower train.batch_size, or give train.seq_len a number.",
    )
    if config.model.name == "mingru" and config.model.timescale is None:
        # A unit that is slower than a slice would go on filling when it acts, beyond all that it was trained on.
        config.model.timescale = train.burn_in + train.slice_steps if train.slice_steps else min(10 * longest, 1e7)


def hold_out(config: Config, watched: bool) -> None:
    """`watched` says that there is a simulator."""
    require(config.env.dataset or not config.eval.holdout, "eval.holdout is a share of env.dataset, and there is none.")
    if config.eval.holdout is None:
        config.eval.holdout = HOLDOUT if config.eval.episodes and not watched else 0.0


def low_precision_pays(config: Config) -> bool:
    """Narrow layers gain nothing from it, and over a long row a recurrent cell's rounding adds up."""
    train, widest = config.train, max(config.model.hidden_size, *config.model.head_sizes)
    return widest >= WIDE and (train.slice_steps or math.inf) + train.burn_in <= SHORT
