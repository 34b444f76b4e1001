"""What the algorithms share."""

from rrl.algos.common.behavior import BehaviorModel
from rrl.algos.common.config import ActorConfig, CriticConfig, EnsembleConfig, MultiStepConfig, OfflineConfig
from rrl.algos.common.learner import Learner, learner_class, make_learner, register_algorithm
from rrl.algos.common.optim import adam, frozen_copy, gradient_step, polyak_update
