from dataclasses import replace

import gymnasium as gym
import pytest

from helpers import build
from rrl.data.actions import ContinuousActions
from rrl.data.spec import Spec
from rrl.training.play import player as module
from rrl.training.play.player import episode_seeds, rollout

SPEC = Spec((2,), None, ContinuousActions((1,), (-1.0,), (1.0,)))


@pytest.mark.parametrize(("env_id", "width"), [("toy_envs:Uneven-v0", 2), ("Pendulum-v1", 3)])
def test_returns_are_those_of_a_plain_loop_with_any_number_of_envs(env_id, width):
    policy, seeds = build(replace(SPEC, observation_shape=(width,)))[0].policy(), episode_seeds(0, 11)
    env, expected = gym.make(env_id, max_episode_steps=40), []
    for seed in seeds:
        (observation, _), carry, total, ended = env.reset(seed=seed), policy.initial_carry(), 0.0, []
        while not any(ended):
            action, carry = policy.act(observation, carry)
            observation, reward, *ended, _ = env.step(action)
            total += float(reward)
        expected.append(total)
    assert len(set(expected)) == 11
    for count in (1, 8):
        assert rollout(policy, [gym.make(env_id, max_episode_steps=40) for _ in range(count)], seeds) == expected


def test_an_env_with_no_limit_is_capped_with_a_warning(monkeypatch, capsys):
    monkeypatch.setattr(module, "STEP_CAP", 7)
    policy = build(SPEC)[0].policy()
    assert rollout(policy, [gym.make("toy_envs:Endless-v0")], [0, 1]) == [70, 70]
    assert "2 episodes were stopped after 7 steps" in capsys.readouterr().err
    assert rollout(policy, [gym.make("toy_envs:Endless-v0", max_episode_steps=9)], [0]) == [90]
    assert "stopped" not in capsys.readouterr().err


def test_more_episodes_extend_the_same_seeds_and_runs_share_none():
    assert episode_seeds(0, 50)[:20] == episode_seeds(0, 20)
    assert not set(episode_seeds(0, 50)) & set(episode_seeds(1, 50))
