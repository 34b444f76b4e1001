"""Trains the policy that plays `halfcheetah-medium-local`: SAC, stopped once its return passes 5,000.

python scripts/halfcheetah_behavior.py RUN    # then copy RUN/policy.pt to rrl/benchmarks/halfcheetah_medium.pt

The shipped file defines the data set, so other weights need a new version in the set's id.
"""

import json
import sys
from pathlib import Path

from rrl.cli import main

GOAL, STAGE = 5_000, 2_000
SETTINGS = """
algo=sac env=halfcheetah seed=0 device=cpu train.threads=1
model=mlp model.num_layers=0 model.head_sizes=[256,256] train.seq_len=1 train.burn_in=0 train.batch_size=256
algo.actor_lr=1e-3 algo.critic_lr=1e-3 algo.tau=0.01 algo.reward_scale=0.3 algo.n_step=1
env.num_envs=1 online.warmup=5000 online.steps_per_update=1 eval.episodes=10 eval.every=2000
"""

if __name__ == "__main__":
    run = Path(sys.argv[1])
    status = main(["train", *SETTINGS.split(), f"train.steps={STAGE}", f"out={run}"])
    while not status and (result := json.loads((run / "result.json").read_text()))["return_mean"] < GOAL:
        status = main(["resume", f"run={run}", f"train.steps={result['steps'] + STAGE}"])
    sys.exit(status)
