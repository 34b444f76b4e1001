"""The data that rehearses the public MuJoCo sets: a strong HalfCheetah policy's, and a half-trained Hopper's.

python scripts/rehearsal.py                 # records the sets, as other scripts do when they need them
python scripts/rehearsal.py POLICY FOLDER   # trains a policy again, to replace scripts/studies/POLICY.pt

The shipped files define the sets, so other weights need new versions in their ids.
"""

import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import rrl
from rrl.commands.job.inputs import LOCAL_ENVS
from rrl.data.sources.minari_store import ensure_dataset
from rrl.deploy.policy import Exploration, load_policy
from rrl.envs.workers import open_simulators
from rrl.runtime.device import compute_context, pick_device
from rrl.training.play.recording import record_episodes

SAC = """
algo=sac seed=0 device=cpu train.threads=1 model=mlp model.num_layers=0 train.seq_len=1 train.burn_in=0
algo.n_step=1 algo.tau=0.01 model.head_sizes=[256,256] env.num_envs=8 online.steps_per_update=4
"""
FIRST = "algo.actor_lr=1e-3 algo.critic_lr=1e-3 online.warmup=10000"
CHEETAH = "env=halfcheetah train.batch_size=256 algo.gamma=0.98 online.replay_size=100000"
POLICIES = {  # the stages of each one's training
    "halfcheetah_strong": [
        f"{CHEETAH} {FIRST} train.steps=50000",
        f"{CHEETAH} algo.actor_lr=4e-4 algo.critic_lr=6e-4 online.warmup=20000 train.steps=75000",
    ],
    "hopper_medium": [f"env.id=Hopper-v5 {FIRST} model.head_sizes=[128,128] train.batch_size=128 train.steps=60000"],
}


class Recipe(NamedTuple):
    policy: str
    simulator: str
    episodes: int
    sampled: bool


SETS = {
    "rehearsal/halfcheetah/sampled-v0": Recipe("halfcheetah_strong", "HalfCheetah-v5", 1000, sampled=True),
    "rehearsal/halfcheetah/greedy-v0": Recipe("halfcheetah_strong", "HalfCheetah-v5", 1000, sampled=False),
    "rehearsal/hopper/sampled-v0": Recipe("hopper_medium", "Hopper-v5", 1000, sampled=True),
}


def train_policy(name: str, folder: Path) -> Path:
    start: list[str] = []
    for stage, settings in enumerate(POLICIES[name]):
        run = rrl.train([*SAC.split(), *settings.split(), *start, f"out={folder / str(stage)}"])
        start = [f"train.init_from={run}"]
    return run / "policy.pt"


def write_set(name: str, folder: Path) -> None:
    recipe = SETS[name]
    policy = load_policy(Path(__file__).with_name("studies") / f"{recipe.policy}.pt")
    with compute_context(pick_device("cpu"), 1, 0), open_simulators(recipe.simulator, {}, LOCAL_ENVS) as envs:
        record_episodes(folder, name, policy, envs, range(recipe.episodes), Exploration(sampled=recipe.sampled))


def record_sets(prefix: str = "") -> None:
    """Those whose ids start with `prefix`, unless they are there already."""
    for name in SETS:
        if name.startswith(prefix):
            ensure_dataset(name, partial(write_set, name))


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            record_sets()
        case [policy, folder] if policy in POLICIES:
            print(train_policy(policy, Path(folder)))
        case _:
            sys.exit(f"{__doc__}\nPOLICY is {' or '.join(POLICIES)}.")
