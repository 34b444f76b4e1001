"""CQL in d3rlpy. It has no recurrence, so for R and D an LSTM encoder reads a window of frames for ONE transition."""

import json
import logging
from dataclasses import dataclass, replace
from itertools import pairwise

import d3rlpy
import gymnasium as gym
import numpy as np
import structlog
import torch
from d3rlpy.dataset import BasicTransitionPicker, Episode, Transition, create_infinite_replay_buffer
from d3rlpy.models import EncoderFactory, VectorEncoderFactory
from torch import Tensor, nn

from workloads import (
    CANDIDATES,
    WORKLOADS,
    Workload,
    peer_arguments,
    pendulum_inputs,
    random_episodes,
    scaled_rewards,
    time_peer,
)


class Encoder(nn.Module):
    """The cast is made here, because d3rlpy cannot log a bfloat16 loss."""

    def __init__(self, work: Workload, action_size: int, cast: bool) -> None:
        super().__init__()
        self.lstm = nn.LSTM(work.observation, work.memory, batch_first=True) if work.memory else None
        self.head, self.cast = nn.Sequential(), cast
        for before, after in pairwise([(work.memory or work.observation) + action_size, *work.head]):
            self.head.extend([nn.Linear(before, after), nn.ReLU()])

    def forward(self, frames: Tensor, *action: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.cast):
            features = self.lstm(frames)[0][:, -1] if self.lstm else frames
            return self.head(torch.cat([features, *action], -1)).float()


@dataclass
class Factory(EncoderFactory):
    workload: str
    cast: bool

    def create(self, observation_shape: tuple[int, ...]) -> nn.Module:
        return Encoder(WORKLOADS[self.workload], 0, self.cast)

    def create_with_action(self, observation_shape: tuple[int, ...], action_size: int, *_: bool) -> nn.Module:
        return Encoder(WORKLOADS[self.workload], action_size, self.cast)

    @staticmethod
    def get_type() -> str:
        return "window"


class WindowPicker(BasicTransitionPicker):
    def __init__(self, steps: int) -> None:
        self.offsets = np.arange(1 - steps, 2)

    def __call__(self, episode: Episode, index: int) -> Transition:
        frames = episode.observations.take(index + self.offsets, axis=0, mode="clip")
        return replace(super().__call__(episode, index), observation=frames[:-1], next_observation=frames[1:])


def learn_pendulum(path: str, seed: int, updates: int) -> float:
    """The last return, with its own penalty, and rrl's widths and inputs: each frame with its change."""
    with np.load(path) as file:
        frames, actions, rewards, seeds = file["frames"][..., :2], file["actions"], file["rewards"], file["seeds"]
    inputs = pendulum_inputs(frames)
    episodes = [
        Episode(seen[:-1], done / 2, earned[:, None], terminated=False)
        for seen, done, earned in zip(inputs(frames), actions, scaled_rewards(rewards), strict=True)
    ]
    d3rlpy.seed(seed)
    buffer, encoder = create_infinite_replay_buffer(episodes), VectorEncoderFactory([64, 64, 64], use_layer_norm=True)
    algorithm = d3rlpy.algos.CQLConfig(
        actor_encoder_factory=encoder,
        critic_encoder_factory=encoder,
        actor_learning_rate=1e-3,
        critic_learning_rate=1e-3,
        temp_learning_rate=1e-3,
        initial_temperature=0.1,
        tau=0.02,
    ).create()
    algorithm.create_impl((4,), 1)
    for _ in range(updates):
        algorithm.update(buffer.sample_transition_batch(256))

    envs = gym.make_vec("Pendulum-v1", len(seeds), vectorization_mode="sync")
    seen, total = envs.reset(seed=seeds.tolist())[0][:, None, :2], 0.0
    for _ in range(200):
        observation, reward, *_ = envs.step(2 * algorithm.predict(inputs(seen[:, -2:])[:, -1]))
        seen, total = np.concatenate([seen, observation[:, None, :2]], 1), total + reward.mean()
    return float(total)


def main() -> None:
    parser = peer_arguments(__doc__)
    parser.add_argument("--learn", nargs=3, metavar=("NPZ", "SEED", "UPDATES"))
    arguments = parser.parse_args()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    torch.set_num_threads(1)
    if arguments.learn:
        print(json.dumps(learn_pendulum(arguments.learn[0], *map(int, arguments.learn[1:]))))
        return
    if arguments.precision == "onednn":
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    work = WORKLOADS[arguments.workload]
    episodes = [
        Episode(frames[:-1], actions.reshape(len(actions), -1), rewards[:, None], terminated=False)
        for frames, actions, rewards in zip(*random_episodes(work), strict=True)
    ]
    buffer = create_infinite_replay_buffer(
        episodes, transition_picker=WindowPicker(work.steps) if work.memory else None
    )
    encoder = Factory(arguments.workload, cast=arguments.precision == "bfloat16")
    if work.discrete:
        config = d3rlpy.algos.DiscreteCQLConfig(encoder_factory=encoder)
    else:
        encoders = {"actor_encoder_factory": encoder, "critic_encoder_factory": encoder}
        config = d3rlpy.algos.CQLConfig(**encoders, n_action_samples=CANDIDATES, alpha_learning_rate=0.0)
    algorithm = config.create()
    algorithm.create_impl(buffer.sample_transition().observation.shape, work.action)
    time_peer(lambda: algorithm.update(buffer.sample_transition_batch(work.rows)), work.rows, arguments.seconds)


if __name__ == "__main__":
    main()
