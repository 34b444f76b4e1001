"""Seconds of updates, on one thread, until a policy first reaches a score; and the return that it ends with.

python scripts/time_to_score.py pendulum|halfcheetah [--learners exact sampled torchrl] [--seeds 0 1 2]

An update's time is taken first, in turns. Only that part needs a quiet machine.
"""

import argparse
from statistics import median
from typing import NamedTuple

from harness import peer_on_pendulum, show, train


class Task(NamedTuple):
    settings: list[str]
    score: float
    updates: int
    every: int
    episodes: int


TASKS = {
    "pendulum": Task(["env=pendulum-mixed", "env.observe=positions", "algo.actor_lr=1e-3"], -200, 3000, 250, 50),
    "halfcheetah": Task(["env=halfcheetah-medium-local"], 4814, 5000, 500, 20),  # the data's return
}
COMMON = ["eval.num_envs=50", "algo.average_policy=false", "algo.num_repeat_actions=10"]  # as TorchRL has them
TURNS, TIMED_UPDATES = 3, 100


def learn(task: Task, learner: str, seed: int) -> tuple[list[float], float]:
    """The return at each evaluation, and the seconds of an update. TorchRL gets the same data and episodes."""
    if learner != "torchrl":
        length = [f"train.steps={task.updates}", f"eval.every={task.every}", f"eval.episodes={task.episodes}"]
        result = train(*task.settings, *length, *COMMON, f"algo.penalty={learner}", f"seed={seed}")
        returns = [row["return_mean"] for row in result["metrics"] if "return_mean" in row]
        return returns, result["update_seconds"] / task.updates
    curve = peer_on_pendulum("torchrl", seed, task.episodes, task.updates, task.every)
    return [found for _, found in curve], curve[-1][0] / task.updates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--learners", nargs="+", choices=["exact", "sampled", "torchrl"], default=["exact", "sampled"])
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    if arguments.task != "pendulum" and "torchrl" in arguments.learners:
        parser.error("torchrl is set up for pendulum only")
    task = TASKS[arguments.task]
    brief = task._replace(updates=TIMED_UPDATES, every=TIMED_UPDATES, episodes=1)
    turns = [{learner: learn(brief, learner, 0)[1] for learner in arguments.learners} for _ in range(TURNS)]
    each = {learner: median(turn[learner] for turn in turns) for learner in arguments.learners}
    show(update_ms={learner: round(1000 * seconds, 1) for learner, seconds in each.items()})
    for seed in arguments.seeds:
        for learner in arguments.learners:
            returns = learn(task, learner, seed)[0]
            updates = next((task.every * count for count, found in enumerate(returns, 1) if found >= task.score), None)
            seconds = updates and round(updates * each[learner])
            show(learner=learner, seed=seed, updates=updates, seconds=seconds, returns=list(map(round, returns)))
