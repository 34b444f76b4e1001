from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from helpers import CONTINUOUS, random_episodes
from rrl.config import EnvConfig
from rrl.core.errors import UserError
from rrl.data.actions import ContinuousActions, DiscreteActions, MultiDiscreteActions
from rrl.data.episodes import Dataset
from rrl.data.prepare.infer_spec import infer_spec


def actions_of(values, wanted=None, **declared):
    episodes = replace(random_episodes(CONTINUOUS, [len(values)]), actions=np.array(values))
    return infer_spec(Dataset(episodes, "", **declared), None, EnvConfig(action_type=wanted)).actions


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([0, 3, 2, 3], {}, DiscreteActions((0, 2, 3))),
        (["up", "down", "up"], {}, DiscreteActions(("down", "up"))),
        ([[0.0], [1.0]], {}, DiscreteActions((0.0, 1.0))),
        ([0.5, 1.5], {"wanted": "discrete"}, DiscreteActions((0.5, 1.5))),
        ([2, 2], {"action_space": Discrete(3, start=1)}, DiscreteActions((1, 2, 3))),
        ([[0, 1], [1, 0]], {}, MultiDiscreteActions((2,), (0, 0), (2, 2), ((0, 1), (0, 1)))),
        (
            [[5.0, 0.5], [9.0, 1.5]],
            {"wanted": "discrete"},
            MultiDiscreteActions((2,), (0, 0), (2, 2), ((5, 9), (0.5, 1.5))),
        ),
        ([[0, 0.5], [2, 1.5], [1, 1]], {}, ContinuousActions((2,), (0, 0.5), (2, 1.5), labels=((0, 1, 2), ()))),
        ([300, 500], {"wanted": "continuous"}, ContinuousActions((), (300,), (500,))),
        ([0, 1], {"action_type": "continuous"}, ContinuousActions((), (0,), (1,))),
        ([[0.5, 7], [-2, 7]], {}, ContinuousActions((2,), (-2, 7), (0.5, 7))),
        ([0.0, 1.0], {"action_space": Box(-2, 2, (1,))}, ContinuousActions((1,), (-2,), (2,))),
        ([[1.0], [9.0]], {"action_space": Box(0, np.inf, (1,))}, ContinuousActions((1,), (0,), (9,))),
    ],
)
def test_actions_are_recognised_and_come_back_as_logged(values, options, expected):
    actions = actions_of(values, **options)
    assert actions == expected
    assert actions.decode(actions.encode(np.array(values))).ravel().tolist() == pytest.approx(np.ravel(values).tolist())


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (list(range(300, 501)), {}, "labels or amounts"),
        ([-1.0, 0.0, 1.0], {}, "labels or amounts"),
        ([[0.0, 10.0], [1.0, 20.0]], {}, "labels or amounts"),
        ([[0, 1], [1, 0]], {"action_space": Discrete(2)}, "one label"),
        (["a", "b"], {"wanted": "continuous"}, "are text"),
        ([0, 5], {"action_space": Discrete(2)}, "action 5 in row 1"),
        ([0, 1], {"action_space": Discrete(2), "wanted": "continuous"}, "contradicts"),
        ([[0.1, 0.2]], {"action_space": Box(-1, 1, (3,))}, r"\(2,\).*\(3,\)"),
        ([300.5, 400], {"action_space": Box(-1, 1, (1,))}, "Check their units"),
        (np.linspace(0, 1, 10_001), {"wanted": "discrete"}, "limit for discrete ones is 10,000"),
    ],
)
def test_ambiguous_or_inconsistent_actions_are_refused(values, options, message):
    with pytest.raises(UserError, match=message):
        actions_of(values, **options)


def test_a_few_actions_out_of_bounds_are_clipped_with_a_warning(capsys):
    values = [[0.0], [1.0], [3.0], [-2.0]]
    assert actions_of(values, action_space=Box(-2, 2, (1,))).encode(np.array(values)).ravel().tolist() == [
        0,
        0.5,
        1,
        -1,
    ]
    assert "25% of the data's actions lie outside" in capsys.readouterr().err
