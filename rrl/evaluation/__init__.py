"""The ways to evaluate a policy: rollouts in a simulator, errors on held-out data, fitted Q evaluation, and a world."""

from rrl.config import Config
from rrl.core import UserError, require
from rrl.evaluation.compare.evaluator import CompareEvaluator
from rrl.evaluation.fqe.evaluator import FQEEvaluator
from rrl.evaluation.rollouts import RolloutEvaluator
from rrl.training import Method

METHODS: dict[str, type[Method]] = {"rollout": RolloutEvaluator, "fqe": FQEEvaluator, "compare": CompareEvaluator}


def require_method_usable(config: Config) -> None:
    name = config.eval.method
    if not config.env.dataset and METHODS[name].uses_data:
        raise UserError(f"eval.method={name} needs logged data, and this run has none. Add env.dataset=FILE.")
