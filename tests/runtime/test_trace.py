"""A replay gives exactly what the function would, and a function that cannot be replayed is simply called."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import rrl
from helpers import BRANCHED, CONTINUOUS, DISCRETE, MODELS, build, pendulum
from rrl.runtime.adam import Adam
from rrl.runtime.trace import PLAIN_CALLS, Traced
from rrl.runtime.trace.replay import Replay
from rrl.training.updater import autocast_update, can_trace

CALLS = PLAIN_CALLS + 5  # two recordings, the replay that binds its calls, and two more
LEARNERS = [(CONTINUOUS, f"algo={name}") for name in ("cql", "td3_bc", "iql", "sac", "bc")]
LEARNERS += [
    (CONTINUOUS, "algo.penalty=exact"),
    (DISCRETE, "algo=cql"),
    *((BRANCHED, f"algo={it}") for it in ("dqn", "bc", "iql")),
]


def assert_same_updates(spec, *options, precision="float32"):
    outcomes = []
    for enabled in (False, True):
        learner, replay = build(spec, *options)
        update = Traced(lambda batch, own=learner: autocast_update(own, batch, precision), enabled)
        torch.manual_seed(0)
        metrics = [copy.deepcopy(update(replay.sample(4))) for _ in range(CALLS)]
        outcomes.append([metrics, learner.state_dict(), torch.get_rng_state()])
        assert bool(update.replay) == enabled
    assert_close(*outcomes, atol=0, rtol=0)


@pytest.mark.parametrize(("spec", "option"), LEARNERS)
def test_each_learner_makes_exactly_the_same_updates(spec, option):
    assert_same_updates(spec, option)


@pytest.mark.parametrize("model", MODELS)
def test_each_memory_makes_exactly_the_same_updates(model, monkeypatch):
    monkeypatch.setattr("rrl.nn.memory.lstm.MIN_STACKED_UNITS", 0)
    assert_same_updates(CONTINUOUS, "algo=td3_bc", f"model={model}", "model.num_layers=2")


def test_so_does_bfloat16():
    assert_same_updates(CONTINUOUS, "algo=cql", "model=gru", precision="bfloat16")


def test_a_replay_skips_python_and_follows_its_inputs_its_state_and_a_changed_rate():
    weight, calls = torch.zeros(2, requires_grad=True), []
    optimizer = Adam([([weight], 1.0)])

    def descend(slope):
        calls.append(1)
        optimizer.zero_grad()
        (weight @ (slope * torch.tensor([1.0, -1.0]))).backward()
        optimizer.step()
        return {"twice": 2 * slope}

    traced = Traced(descend)
    for step in range(1, 21):  # with a constant gradient, each of Adam's steps is its rate
        optimizer.set_learning_rate(step)
        assert traced(torch.full((2,), 3.0))["twice"].tolist() == [6, 6]
    assert_close(weight, torch.tensor([-210.0, 210.0]))
    assert traced(torch.tensor([1.0, 4.0]))["twice"].tolist() == [2, 8] and len(calls) == PLAIN_CALLS + 2
    assert traced(torch.ones(()))["twice"].tolist() == 2  # another shape


def test_a_subclass_is_not_traced_unless_it_says_so_and_the_key_stops_all_tracing(monkeypatch):
    recordings = []
    monkeypatch.setattr("rrl.runtime.trace.Replay", lambda *given: recordings.append(1) or Replay(*given))
    given = pendulum(f"train.steps={CALLS}", "eval.method=fqe", "eval.updates=40", "algo=bc")
    rrl.train([*given, "train.trace=false"])
    assert not recordings
    rrl.train(given)
    assert len(recordings) == 2
    learner, config = (
        build(CONTINUOUS, "algo=bc")[0],
        SimpleNamespace(model=SimpleNamespace(name="lstm", actor="gaussian")),
    )
    assert can_trace(learner, config, torch.device("cpu"))
    learner.__class__ = type("Edited", (type(learner),), {})
    assert not can_trace(learner, config, torch.device("cpu"))


def counts_in_python(state, x):
    state["calls"] = state.get("calls", 0) + 1
    return x * state["calls"]


def replaces_its_tensor(state, x):
    state["total"] = state.get("total", torch.zeros(3)) + x
    return state["total"]


def reads_a_value(state, x):
    return x if x.sum() > 39 else -x


def selects_by_a_mask(state, x):
    return x[x > 13].sum()


@pytest.mark.parametrize("function", [counts_in_python, replaces_its_tensor, reads_a_value, selects_by_a_mask])
def test_what_a_replay_would_get_wrong_is_not_replayed(function):
    ours, theirs = {}, {}
    traced = Traced(lambda x: function(ours, x))
    for x in torch.arange(20.0)[:, None].expand(-1, 3):
        assert_close(traced(x), function(theirs, x))
    assert traced.replay is None


@pytest.mark.parametrize("seed", range(20))
def test_random_programs_with_views_and_changes_in_place_give_the_same(seed):
    """Their intermediate results have one size, so that they take over each other's storage."""
    operations = [
        lambda a, b: a + b,
        lambda a, b: a.T,
        lambda a, b: a.tanh().mul_(b),
        lambda a, b: a.add_(b.clone(), alpha=0.5),
        lambda a, b: torch.zeros(3, 3),
        lambda a, b: torch.ones_like(a) * 2,
        lambda a, b: a.clone().t_(),
        lambda a, b: a.cos() @ b.sin(),
        lambda a, b: torch.rand_like(a),
        lambda a, b: torch.empty(3, 3).copy_(a),
        lambda a, b: torch.tensor([[1.0, 2, 3]] * 3),
        lambda a, b: a.sort(0).values,
    ]
    program = torch.randint(1000, (25, 3), generator=torch.Generator().manual_seed(seed)).tolist()
    outcomes = []
    for enabled in (False, True):
        state = torch.ones(3, 3)

        def run(x, state=state):
            values = [x.clone(), state]
            for operation, a, b in program:
                values.append(operations[operation % len(operations)](values[a % len(values)], values[b % len(values)]))
            state.copy_(sum(values[-8:]).sin())
            return values[-3:]

        torch.manual_seed(0)
        traced = Traced(run, enabled)
        outcomes.append([torch.stack([*traced(torch.randn(3, 3)), state]) for _ in range(CALLS)])
        assert bool(traced.replay) == enabled
    assert_close(*outcomes, atol=0, rtol=0)
