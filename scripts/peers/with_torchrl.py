"""CQL in TorchRL, set up for speed and for right results on sequences.

Its continuous loss repeats observations along the time axis, so a recurrent module inside it is slow and wrong. Here
each LSTM runs once outside, and the loss is handed features. Only the loss's needed terms are computed.
"""

import copy
import json
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import Tensor, nn
from torchrl.data import Bounded, Categorical
from torchrl.modules import MLP, ProbabilisticActor, QValueActor, TanhNormal
from torchrl.objectives import CQLLoss, DiscreteCQLLoss, SoftUpdate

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


class History(nn.Module):
    """With `around`, the input also goes past the LSTM, as in rrl."""

    def __init__(self, inputs: int, width: int, around: bool) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, width, batch_first=True) if width else None
        self.around, self.size = around, width + inputs * (around or not width)

    def forward(self, frames: Tensor) -> Tensor:
        if self.lstm is None:
            return frames
        output = self.lstm(frames)[0]
        return torch.cat([frames, output], -1) if self.around else output


class Gaussian(nn.Module):
    """The loss passes the critic only those keys that the actor reads, so the actor takes the critic's too."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head, self.split = head, NormalParamExtractor()

    def forward(self, features: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        return self.split(self.head(features).float())


class Trainer:
    def __init__(self, work: Workload, data: tuple[np.ndarray, ...], precision: str, learning: bool = False) -> None:
        """`learning` takes rrl's settings for a small task, and its LayerNorm, in place of the cheapest ones."""
        self.work, self.data, self.precision = work, [torch.as_tensor(part) for part in data], precision
        self.tau, rate = (0.02, 1e-3) if learning else (0.005, 3e-4)
        self.for_actor, self.for_critic = (History(data[0].shape[-1], work.memory, learning) for _ in range(2))
        self.for_target, size = copy.deepcopy(self.for_critic).requires_grad_(False), self.for_critic.size

        def head(inputs: int, outputs: int, norm: bool = False) -> nn.Module:
            extra = {"norm_class": nn.LayerNorm, "norm_kwargs": {"normalized_shape": work.head[0]}} if norm else {}
            return MLP(inputs, outputs, num_cells=work.head, activation_class=nn.ReLU, **extra)

        if work.discrete:
            network = QValueActor(head(size, work.action), in_keys=["critic"], spec=Categorical(work.action))
            self.loss = DiscreteCQLLoss(network, action_space="categorical", delay_value=True)
        else:
            self.gaussian = Gaussian(head(size, 2 * work.action))
            actor = ProbabilisticActor(
                TensorDictModule(self.gaussian, ["actor", "critic"], ["loc", "scale"]),
                in_keys=["loc", "scale"],
                spec=Bounded(-1, 1, (work.action,)),
                distribution_class=TanhNormal,
            )
            critic = TensorDictModule(
                head(size + work.action, 1, learning), ["critic", "action"], ["state_action_value"]
            )
            options = {"min_q_weight": 0.03, "alpha_init": 0.1} if learning else {}
            self.loss = CQLLoss(
                actor, critic, loss_function="l2", num_random=CANDIDATES, deactivate_vmap=True, **options
            )
        self.loss.make_value_estimator(gamma=0.99)
        self.follow = SoftUpdate(self.loss, tau=self.tau)
        trained = nn.ModuleList([self.loss, self.for_actor, self.for_critic]).parameters()
        self.optimizer = torch.optim.Adam([weight for weight in trained if weight.requires_grad], rate, fused=True)

    def batch(self) -> TensorDict:
        """One gather, which is quicker than TorchRL's own replay buffer."""
        work, (frames, actions, rewards) = self.work, self.data
        episode = torch.randint(len(frames), (work.rows, 1))
        steps = torch.randint(rewards.shape[1] - work.steps + 1, (work.rows, 1)) + torch.arange(work.steps + 1)
        seen, taken = frames[episode, steps], (episode, steps[:, :-1])
        never = torch.zeros(work.rows, work.steps, 1, dtype=torch.bool)
        now = {"critic": self.for_critic(seen[:, :-1]), "action": actions[taken]}
        later = {"critic": self.for_target(seen)[:, 1:], "reward": rewards[taken][..., None]}
        if not work.discrete:
            features = self.for_actor(seen)
            now["actor"], later["actor"] = features[:, :-1], features[:, 1:].detach()
        return TensorDict(now | {"next": later | {"done": never, "terminated": never}}, never.shape[:2]).reshape(-1)

    def total(self, batch: TensorDict) -> Tensor:
        if self.work.discrete:
            terms = self.loss(batch)
            return terms["loss_qvalue"] + terms["loss_cql"]
        for_critic, for_actor = (batch.clone(False).set(key, batch[key].detach()) for key in ("actor", "critic"))
        actor_loss, entropy = self.loss.actor_loss(for_actor)
        critic_loss = self.loss.q_loss(for_critic)[0] + self.loss.cql_loss(for_critic)[0]
        return critic_loss + actor_loss + self.loss.alpha_loss(entropy)[0]

    def update(self) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.precision == "bfloat16"):
            total = self.total(self.batch())
        self.optimizer.zero_grad()
        total.backward()
        self.optimizer.step()
        self.follow.step()
        for ours, theirs in zip(self.for_target.parameters(), self.for_critic.parameters(), strict=True):
            ours.lerp_(theirs.detach(), self.tau)


def learn_pendulum(path: Path, seed: int, updates: int, every: int) -> None:
    """Print (seconds of updates, return) pairs. The peer gets rrl's scaled inputs, with their differences."""
    with np.load(path) as file:
        frames, actions, rewards, seeds = file["frames"][..., :2], file["actions"], file["rewards"], file["seeds"]
    inputs = pendulum_inputs(frames)

    @torch.no_grad()
    def evaluate() -> float:
        envs = gym.make_vec("Pendulum-v1", len(seeds), vectorization_mode="sync")
        seen, total, carry = envs.reset(seed=seeds.tolist())[0][:, None, :2], 0.0, None
        for _ in range(200):
            x = torch.as_tensor(inputs(seen[:, -2:])[:, -1:])
            y, carry = trainer.for_actor.lstm(x, carry)
            with trainer.loss.actor_network_params.to_module(trainer.loss.actor_network):
                action = 2 * trainer.gaussian(torch.cat([x, y], -1)[:, 0], x)[0].tanh()
            observation, reward, *_ = envs.step(action.numpy())
            seen, total = np.concatenate([seen, observation[:, None, :2]], 1), total + reward.mean()
        return float(total)

    torch.manual_seed(seed)
    scaled = scaled_rewards(rewards)
    trainer = Trainer(WORKLOADS["pendulum"], (inputs(frames), actions / 2, scaled), "float32", learning=True)
    curve, spent = [], 0.0
    for _ in range(updates // every):
        began = time.perf_counter()
        for _ in range(every):
            trainer.update()
        spent += time.perf_counter() - began
        curve.append((spent, evaluate()))
    print(json.dumps(curve))


if __name__ == "__main__":
    parser = peer_arguments(__doc__)
    parser.add_argument("--learn", nargs=4, metavar=("NPZ", "SEED", "UPDATES", "EVERY"))
    parser.add_argument("--compile", action="store_true", help="the loss's dominant term")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if arguments.precision == "onednn":
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    if arguments.learn:
        learn_pendulum(Path(arguments.learn[0]), *map(int, arguments.learn[1:]))
    else:
        work = WORKLOADS[arguments.workload]
        trainer = Trainer(work, random_episodes(work), arguments.precision)
        if arguments.compile and work.discrete:
            trainer.total = torch.compile(trainer.total)
        elif arguments.compile:
            trainer.loss.cql_loss = torch.compile(trainer.loss.cql_loss)
        time_peer(trainer.update, work.rows * work.steps, arguments.seconds)
