"""Creates simulators from their registered Gymnasium ids."""

import importlib.util
import re
import warnings
from importlib.metadata import version
from typing import Any

import gymnasium as gym
from packaging.version import Version

from rrl.config import EnvConfig
from rrl.core import UserError, cause_of, first_line, install_line, require, warn
from rrl.core.errors import exit_is_a_crash

EXTRAS = ("popgym", "minigrid")
EARLY_CONTACTS = "mujoco_before_3_5"  # a key of `env.kwargs` that rrl applies itself
WITH_MARGINS = "Hopper|Ant|Humanoid|Pusher"  # Gymnasium's simulators whose geoms have a contact margin
PUBLIC_MUJOCO_SET = r"mujoco/.+|(halfcheetah|hopper|walker2d)-[a-z-]+-v2"


class SimulatorMissing(UserError):
    """The id is unknown here: it is misspelt, or its package is not installed."""


def make_env(env_id: str, kwargs: dict[str, Any]) -> gym.Env:
    if "mujoco" in str(getattr(gym.registry.get(env_id), "entry_point", "")):
        _prepare_mujoco(env_id)
    if (package := env_id.partition(":")[0]) in EXTRAS and not importlib.util.find_spec(package):
        raise SimulatorMissing(f"env.id={env_id} needs {package}. Install it: {install_line(package)}")
    try:
        with warnings.catch_warnings(), exit_is_a_crash():
            # D4RL's presets choose the older versions on purpose.
            warnings.filterwarnings("ignore", message=".*is out of date")
            env = gym.make(env_id, **{key: value for key, value in kwargs.items() if key != EARLY_CONTACTS})
    except UserError:
        raise
    except (gym.error.UnregisteredEnv, ModuleNotFoundError) as error:
        remedy = "For a simulator from another package, install it and write env.id=module:Id."
        if ":" in env_id and isinstance(error, ModuleNotFoundError):
            remedy = "Install the module, or put its folder on PYTHONPATH: PYTHONPATH=. rrl ..."
        elif ":" in env_id:
            remedy = "Check the id that the module registers."
        cause = first_line(error).rstrip("?")
        raise SimulatorMissing(f"env.id={env_id} is not available: {cause}.\n{remedy}") from error
    except (gym.error.Error, ImportError, TypeError, ValueError, AssertionError) as error:
        raise UserError(f"{env_id} could not be made: {first_line(error)}. Check env.id and env.kwargs.") from error
    model: Any = (
        kwargs.get(EARLY_CONTACTS) and "mujoco" in type(env.unwrapped).__module__ and vars(env.unwrapped)["model"]
    )
    if model and Version(version("mujoco")) >= Version("3.5"):
        model.geom_margin /= 2  # from 3.5, a contact's margin is the sum of its two geoms' margins, and not the larger
    return env


def simulator_kwargs(config: EnvConfig) -> dict[str, Any]:
    """`env.kwargs`, and for a public MuJoCo set the physics that it was recorded in."""
    name, simulator = config.dataset or "", config.id or ""
    is_copy = config.d4rl_scale and simulator.endswith("-v4") and name.endswith(".hdf5")  # a D4RL preset's own file
    applies = (is_copy or re.fullmatch(PUBLIC_MUJOCO_SET, name)) and re.match(WITH_MARGINS, simulator)
    return ({EARLY_CONTACTS: True} if applies else {}) | config.kwargs


def try_one_step(env: gym.Env, env_id: str) -> None:
    """Many wrong arguments fail only in `step`. This reports them at the start, before the first evaluation."""
    with exit_is_a_crash():
        try:
            env.reset(seed=0)
            env.action_space.seed(0)
            env.step(env.action_space.sample())
        except Exception as error:
            raise UserError(f"{env_id} fails on its first step ({cause_of(error)}). Check env.kwargs.") from error


def time_limit(env: gym.Env | None) -> int | None:
    return env.spec.max_episode_steps if env and env.spec else None


def _prepare_mujoco(env_id: str) -> None:
    require(importlib.util.find_spec("mujoco"), f"{env_id} needs MuJoCo. Install it: {install_line('mujoco')}")
    import mujoco

    # With no handler, MuJoCo writes MUJOCO_LOG.TXT into the working folder.
    mujoco.set_mju_user_warning(lambda message: None if "deprecated" in message else warn(f"MuJoCo: {message}"))
