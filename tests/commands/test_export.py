import json
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rrl
from helpers import MODELS, QUICK, ROOT, pendulum, slow
from rrl.core.observations import flatten


def exported(rrl_command, *overrides):
    run = rrl.train([*overrides, "eval.episodes=0"])
    status, _, err = rrl_command("export", f"run={run}")
    assert status == 0, err
    return rrl.load_policy(run), onnxruntime.InferenceSession(run / "policy.onnx")


def assert_same_actions(policy, session, observations, rows):
    """`observations` gives each step's parts by name, with `rows` in front."""
    rng, ports = np.random.default_rng(0), {port.name: port for port in session.get_inputs()}
    carry, flat = policy.initial_carry(rows), np.zeros((rows, ports["carry"].shape[1]), np.float32)
    for parts in observations:
        first = rng.random(rows) < 0.03
        action, carry = policy.act(parts.get("", parts), carry, first)
        inputs = {f"observation.{name}".rstrip("."): part.astype(np.float32) for name, part in parts.items()}
        theirs, flat = session.run(
            None, {name: inputs[name] for name in ports if name in inputs} | {"carry": flat, "first": first}
        )
        assert theirs.shape == action.shape
        assert_array_equal(theirs, action) if policy.spec.discrete else assert_allclose(theirs, action, atol=1e-4)
        assert_allclose(flat[:, : carry["memory"][0].numel()], carry["memory"].flatten(1), atol=1e-4)


def test_a_masked_continuous_policy_matches_over_an_episode_with_resets_at_any_batch_size(rrl_command, monkeypatch):
    options = "model=lstm", "model.num_layers=2", "env.observe=[2,0]", "model.previous_action=true", "out=run"
    policy, session = exported(rrl_command, *pendulum(*options))
    for rows in (1, 5):
        envs = gym.make_vec("Pendulum-v1", rows, vectorization_mode="sync")
        envs.reset(seed=0)
        assert_same_actions(policy, session, ({"": envs.step(envs.action_space.sample())[0]} for _ in range(200)), rows)

    # The same graph differs from another policy, and is then not written.
    other = rrl.train(pendulum(*options, "seed=1", "out=other"))
    monkeypatch.setattr("rrl.deploy.onnx_file.to_onnx", lambda *given: onnx.load("run/policy.onnx"))
    status, _, err = rrl_command("export", f"run={other}")
    assert status == 1 and "differs from the policy" in err and not (other / "policy.onnx").exists()


CASES = [("gru", "nested", "branched"), ("mingru", "discrete", "discrete"), ("mlp", "channels_last", "joint")]
CASES += [("transformer", "tuple", "discrete")]


@pytest.mark.parametrize(("model", "sees", "does"), [*(slow(*case) for case in CASES[:-1]), CASES[-1]])
def test_each_other_model_observation_and_choice_matches_too(model, sees, does, rrl_command):
    assert {"lstm", *(case[0] for case in CASES)} == set(MODELS)
    task = ["algo=dqn", "env.id=toy_envs:Anything-v0", f"env.kwargs={{sees:{sees},does:{does}}}", "online.warmup=30"]
    policy, session = exported(rrl_command, *QUICK, *task, f"model={model}", "model.num_layers=2")
    for rows in (1, 3):
        space = gym.vector.utils.batch_space(gym.make("toy_envs:Anything-v0", sees=sees).observation_space, rows)
        space.seed(0)
        samples = (flatten(space.sample()) for _ in range(100))
        arrays = ({name: part for name, part in it.items() if isinstance(part, np.ndarray)} for it in samples)
        assert_same_actions(policy, session, arrays, rows)


def test_text_labels_and_column_names_are_inside_and_the_documented_loop_runs(rrl_command):
    rng = np.random.default_rng(0)
    rows = (f"{rng.normal():.3f},{rng.normal():.3f},{rng.choice(['öffnen', 'hold'])},1" for _ in range(50))
    Path("log.csv").write_text("\n".join(["state_level,state_flow,action,reward", *rows]), encoding="utf-8")
    policy, session = exported(rrl_command, *QUICK, "env.dataset=log.csv", "out=run")
    about = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert about == {
        "format_version": 1,
        "observation_columns": ["state_level", "state_flow"],
        "action_columns": ["action"],
    }
    assert str(ROOT).encode() not in Path("run/policy.onnx").read_bytes()

    rrl.export("run", "policy.onnx", guard=False)
    frames, applied, carry = rng.normal(size=(20, 2)).astype(np.float32), [], policy.initial_carry()
    loop = re.search(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(encoding="utf-8"), re.S)[1]
    exec(loop, {"readings": lambda: ((frame, False) for frame in frames), "apply": applied.append})
    for frame, theirs in zip(frames, applied, strict=True):
        action, carry = policy.act(frame, carry)
        assert theirs == action


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "Name the run"), (["run=absent"], "no rrl policy"), (["run=.", "out=policy.pt"], ".onnx")],
)
def test_a_mistake(arguments, message, rrl_command):
    status, _, err = rrl_command("export", *arguments)
    assert status == 2 and message in err
