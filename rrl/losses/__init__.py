"""Pure functions of tensors. Each checks its shapes, because an unintended broadcast would train without error."""

from rrl.losses.cql import cql_penalty, draw_from_softmax, draw_steps, uniform_near
from rrl.losses.imitation import ERROR_SMOOTHING, cross_entropy, imitation_weight
from rrl.losses.masked import masked_mean, masked_mse
from rrl.losses.td import (
    double_q_value,
    expectile_loss,
    lambda_returns,
    multi_step_target,
    standardize_rewards,
    td_loss,
    td_target,
)
