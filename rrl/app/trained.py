"""What `eval` and `collect` share: a finished run's policy, and simulators that fit it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym

from rrl.app import settings
from rrl.app.opening import simulators
from rrl.app.schema import Config, check
from rrl.app.summary import rewarded
from rrl.data.spec import require_fit
from rrl.errors import UserError, require
from rrl.policy import Policy, load_policy
from rrl.runtime.device import compute, pick_device
from rrl.runtime.run_folder import RunFolder


def open_run(values: dict[str, Any], command: str, simulated: bool = True) -> tuple[RunFolder, Config, Policy]:
    """`run` names a run or a policy file in one, such as RUN/best.pt. The other `values` are set in its config."""
    values = dict(values)
    run = values.pop("run", None)
    file = Path(run).expanduser() if run and Path(run).expanduser().is_file() else None
    require(
        not file or RunFolder(file.parent).config.exists(),
        f"{file} is not in its run folder, whose config rrl {command} needs. On its own, use it with rrl.load_policy.",
    )
    folder = RunFolder.existing(str(file.parent) if file else run)
    config = check(settings.load(folder.config, values))
    if simulated and not config.env.id:
        can_estimate = command == "eval" and rewarded(folder.read_result())
        offline = ", or eval.method=fqe to judge it by its logs" if can_estimate else ""
        raise UserError(f"This run has no simulator for rrl {command} to play in. Add env.id=ID{offline}.")
    return folder, config, load_policy(file or folder.policy)


@contextmanager
def simulators_for(policy: Policy, config: Config, count: int) -> Iterator[list[gym.Env]]:
    with compute(pick_device("cpu"), 1, config.seed), simulators(config, count) as envs:
        require_fit(policy.spec, envs[0], "The policy")
        yield envs
