"""The config's schema. configs/rrl.yaml explains the keys outside `algo` and `model`, and holds their defaults.

For those keys, a default in this file is the value for a stored run that predates the key.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, ClassVar

from rrl.config import sizes
from rrl.config.env import CorruptConfig, EnvConfig
from rrl.config.fields import Section, Settings, setting
from rrl.core import UserError, require

FQE_READINGS = 40  # how often FQE reads its estimate during a fit, and so its smallest number of updates
# Keys that earlier runs lack. At these values they change neither the name of a sweep's job nor a report's groups.
ADDED_DEFAULTS = {"env.privileged": False, "eval.deterministic": True, "model.actor": "gaussian"}
ADDED_DEFAULTS |= {"model.previous_reward": False} | {f"env.corrupt.{it}": 0 for it in CorruptConfig.defaults()}


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Section):
    prefix = "train."
    steps: int = setting(auto=True, at_least=1)
    batch_size: int = setting(auto=True, at_least=1)
    seq_len: int | str
    burn_in: int = setting(auto=True, at_least=0)
    threads: int | None = setting(at_least=1, at_most=1024)
    log_every: int = setting(at_least=1)
    checkpoint_every: int = setting(at_least=1)
    env_steps: int | None = setting(None, at_least=1)
    init_from: str | None = None
    precision: str = setting("float32", choices=("auto", "float32", "bfloat16"))
    memory_steps: int | None = setting(None, at_least=0, at_most=10_000_000)
    augment: bool | None = setting(None, if_absent=False)
    trace: bool = True
    cuda_graph: bool = False
    stream: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seq_len != "episode" and not (isinstance(self.seq_len, int) and self.seq_len >= 1):
            raise UserError(f"train.seq_len must be at least 1, or episode; not {self.seq_len!r}.")
        if not self.slice_steps and self.cuda_graph:
            raise UserError("train.cuda_graph needs batches of one shape, so train.seq_len cannot be episode.")

    @property
    def slice_steps(self) -> int | None:
        """The trained steps in a slice, or None when training on whole episodes."""
        return self.seq_len if isinstance(self.seq_len, int) else None


@dataclass(frozen=True, kw_only=True)
class OnlineConfig(Section):
    """All of these are null in an offline run."""

    prefix = "online."
    enabled: bool | None = None
    warmup: int | None = setting(None, at_least=0)
    steps_per_update: float | None = setting(None, at_least=0.001)
    replay_size: int | None = setting(None, at_least=2)
    epsilon: float | None = setting(None, at_least=0, at_most=1)
    epsilon_steps: int | None = setting(None, at_least=0)
    data_share: float | None = setting(None, at_least=0, below=1)

    def env_steps_for(self, updates: int) -> int:
        """How many simulator steps are played before that many updates are made."""
        return (self.warmup or 0) + math.ceil(round(updates * (self.steps_per_update or 1), 6))

    def updates_for(self, env_steps: int) -> int:
        return max(1, math.floor(round((env_steps - (self.warmup or 0)) / (self.steps_per_update or 1), 6)))


@dataclass(frozen=True, kw_only=True)
class WorldConfig(Section):
    prefix = "world."
    path: str | None = None
    steps: int | None = setting(None, at_least=1, at_most=10_000_000)


@dataclass(frozen=True, kw_only=True)
class EvalConfig(Section):
    prefix = "eval."
    method: str = setting(choices=("rollout", "fqe", "compare"))
    every: int = setting(auto=True, at_least=1)
    episodes: int = setting(at_least=0, bytes_each=200)
    num_envs: int = setting(at_least=1)
    holdout: float = setting(auto=True, if_absent=0.0, at_least=0, at_most=0.5)
    updates: int | None = None
    deterministic: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.updates is not None and not FQE_READINGS <= self.updates < 1e12:
            raise UserError(f"eval.updates must be a whole number, {FQE_READINGS} or more, not {self.updates}.")


@dataclass(frozen=True, kw_only=True)
class LoggerConfig(Section):
    """All keys but the name are for wandb."""

    prefix = "logger."
    name: str = setting(choices=("local", "wandb", "tensorboard"))
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    id: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("project", "entity", "group", "id"):
            require(self.name == "wandb" or getattr(self, key) is None, f"logger.{key} needs logger=wandb.")
        require(re.fullmatch(r"[\w-]{0,64}", self.id or ""), "logger.id has up to 64 letters, digits, _ and -.")


@dataclass(frozen=True)
class TaskInfo:
    """What the data and the simulator tell about a task. The automatic values are chosen from it."""

    size: int  # see `Spec.size`
    discrete: bool
    action_size: int
    state_shape: Any
    longest_logged: int = 0  # steps in the data's longest episode
    step_limit: int = 0  # the most steps in an episode of the simulator; 0 if there is no simulator
    has_time_limit: bool = False  # whether that limit is the simulator's own
    frame_bytes: int = 1
    logged_steps: int = 0
    has_images: bool = False
    best_return: float | None = None  # of the logged episodes

    @property
    def small(self) -> bool:
        """For plug-ins. rrl's own defaults follow `by_size`."""
        return self.size <= sizes.SMALL

    def by_size(self, small: float, medium: float, large: float) -> float:
        return sizes.by_size(self.size, small, medium, large)

    def count_by_size(self, small: int, medium: int, large: int, step: int = 1) -> int:
        return sizes.count_by_size(self.size, small, medium, large, step)


@dataclass(frozen=True, kw_only=True)
class AlgoConfig(Section):
    """The `algo.*` keys that every algorithm has."""

    prefix = "algo."
    needs_data: ClassVar[bool] = True  # false for an algorithm that can learn from a simulator alone
    needs_rewards: ClassVar[bool] = True
    needs_world: ClassVar[bool] = False  # true for one whose learner is a `WorldLearner`
    clones: ClassVar[bool] = False  # true for one that begins by cloning, and saves an average of its actor
    any_actor: ClassVar[bool] = False  # true for one that uses only the methods of `ActorHead`
    name: str
    gamma: float = setting(0.99, at_least=0, at_most=1)
    memory_lr_scale: float = setting(auto=True, above=0)  # the memory's learning rate, as a share of the head's

    @property
    def has_schedule(self) -> bool:
        """Whether an update depends on the learner's `updates_made`. It can then be neither traced nor graphed."""
        return False

    def check(self, train: TrainConfig) -> None:
        """Raise `UserError` if these settings conflict with the `train.*` keys."""

    def auto(self, task: TaskInfo, config: "Config") -> dict[str, Any]:
        """Values by dotted key for the keys that the user left null, in this section or in any other."""
        return {"algo.memory_lr_scale": task.by_size(1.0, 0.3, 0.3)}

    def advice(self, task: TaskInfo) -> str:
        """What to try when the policy's return is far below the data's."""
        return "staying closer to the data: algo=cql"


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Section):
    """The `model.*` keys that every memory has."""

    prefix = "model."
    has_memory: ClassVar[bool] = True
    continuous_lr_scale: ClassVar[float | None] = None  # if set, the default `algo.memory_lr_scale` for such actions
    name: str
    state_shape: Any = None  # ONE frame as the network sees it; derived when null, checked when given
    hidden_size: int = setting(auto=True, at_least=1)  # the memory's width
    num_layers: int = setting(1, at_least=1)  # the memory's depth
    head_sizes: list[int] = setting(auto=True)  # the widths of each head's layers
    differences: bool = True  # also input each frame's change from the one before
    previous_action: bool = setting(auto=True)  # also input the action that led to each frame
    incremental: bool = setting(auto=True, if_absent=False)  # add to the previous action, as a PI controller does
    layer_norm: bool = True  # in the Q heads
    previous_reward: bool = False  # also input the reward of the step that led to each frame
    target_return: float | None = None  # if set, also input the return to go, which starts from this, and the time step
    actor: str = "gaussian"  # the policy's form, for continuous actions
    actor_args: dict[str, Any] = field(default_factory=dict)  # its own settings

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.state_shape, list | dict | None):
            raise UserError("model.state_shape must be a list of whole numbers, such as [2,3], or one for each part.")
        if self.incremental and (self.previous_action is False or not self.differences):
            raise UserError("model.incremental needs model.previous_action and model.differences, which mlp turns off.")
        require(not self.incremental or self.actor == "gaussian", "model.incremental needs model.actor=gaussian.")
        widths = self.head_sizes
        if widths is not None and not (widths and all(isinstance(width, int) and width > 1 for width in widths)):
            raise UserError("model.head_sizes must list at least one width, each 2 or more, such as [256,256].")

    @property
    def reads_rewards(self) -> bool:
        return self.previous_reward or self.target_return is not None

    @property
    def reach(self) -> float:
        """The most steps back that an output can depend on."""
        return math.inf if self.has_memory else int(self.differences or self.previous_action)

    def attention_weights(self, frames: int) -> int:
        """How many the backward pass keeps for each of a row's `frames`."""
        return 0

    def auto(self, task: TaskInfo, config: "Config") -> dict[str, Any]:
        """Values by dotted key for this memory's own null keys. All other keys of `config` are resolved."""
        return {}


@dataclass(frozen=True, kw_only=True)
class Config(Section):
    """Between `check` and `resolve` the automatic keys are None. After `resolve` nothing changes."""

    algo: AlgoConfig
    model: ModelConfig
    env: EnvConfig
    train: TrainConfig
    online: OnlineConfig
    world: WorldConfig
    eval: EvalConfig
    logger: LoggerConfig
    device: str
    seed: int = setting(at_least=0, below=2**63)
    out: str | None
    plugins: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.algo.check(self.train)
        if self.algo.has_schedule and self.train.cuda_graph:
            raise UserError("These algo.* settings change the update as the run goes, so it takes no train.cuda_graph.")

    @property
    def is_online(self) -> bool:
        if self.online.enabled is not None:
            return self.online.enabled
        return self.env.dataset is None or bool(self.train.env_steps and self.train.init_from)

    def with_values(self, values: Mapping[str, Any], only_nulls: bool = False) -> "Config":
        """A copy with `values` set by dotted key."""
        changes: dict[str, Any] = defaultdict(dict)
        for path, value in values.items():
            section, _, key = path.rpartition(".")
            if not only_nulls or getattr(getattr(self, section, self), key) is None:
                changes[section][key] = value
        sections = {name: replace(getattr(self, name), **keys) for name, keys in changes.items() if name}
        return replace(self, **sections, **changes[""])

    def unresolved_keys(self) -> list[str]:
        """The `auto` keys that are still None."""
        keys = [(part, key) for part in vars(self).values() if isinstance(part, Section) for key in fields(part)]
        return [part.prefix + it.name for part, it in keys if it.metadata.get("auto") and vars(part)[it.name] is None]

    def to_settings(self) -> Settings:
        settings = asdict(self)
        settings["model"].setdefault("timescale", None)  # config.yaml has this key with every memory
        return settings
