"""Steps several simulators at once, in this process or in one worker process each. Workers do not import torch."""

import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import IO, Any, cast

import cloudpickle
import gymnasium as gym
import numpy as np

from rrl.config import EnvConfig
from rrl.core import SimulatorCrashed, cause_of, how_process_ended
from rrl.core.errors import IN_SIMULATOR, exit_is_a_crash
from rrl.envs.formula_reward import FormulaReward
from rrl.envs.make import make_env, simulator_kwargs
from rrl.task.formulas import BoundFormula

CLOSE_TIMEOUT_SECONDS = 5
SUCCESS_KEYS = ("is_success", "success")
# Unlike multiprocessing, this never runs the caller's main module again, and a daemon may start it.
_START = "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from rrl.envs.workers import serve; serve()"


class Worker(gym.Env):
    """A proxy for a simulator that runs in a new Python process, which exits when this one does."""

    def __init__(self, env_id: str, kwargs: dict[str, Any], reward: BoundFormula | None) -> None:
        self._process = subprocess.Popen([sys.executable, "-c", _START], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._requests, self._replies = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)
        self.send(sys.path)
        # An id that the caller's script registered is unknown to a new interpreter.
        self.send((env_id, kwargs, reward, None if ":" in env_id else gym.registry.get(env_id)))

    def wait_until_ready(self) -> None:
        self.observation_space, self.action_space, self.spec = self.receive()

    def send(self, request: object) -> None:
        with suppress(BrokenPipeError):  # `receive` reports why the worker died
            cloudpickle.dump(request, self._requests)
            self._requests.flush()

    def receive(self) -> Any:
        try:
            reply = pickle.load(self._replies)
        except (EOFError, pickle.UnpicklingError) as error:
            raise SimulatorCrashed(f"A simulator's process {how_process_ended(self._process.wait())}.") from error
        if isinstance(reply, SimulatorCrashed):
            raise reply
        return reply

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._requests.close()
        self._replies.close()
        try:
            self._process.wait(CLOSE_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


@contextmanager
def open_simulators(
    env_id: str, kwargs: dict[str, Any], count: int, isolated: bool = False, reward: BoundFormula | None = None
) -> Iterator[list[gym.Env]]:
    """Create `count` simulators. With `isolated`, each runs in its own process. `reward` replaces their own."""
    with ExitStack() as stack:
        envs = [stack.enter_context((Worker if isolated else _make)(env_id, kwargs, reward)) for _ in range(count)]
        for env in envs:
            if isinstance(env, Worker):
                env.wait_until_ready()
        yield envs


def simulators(config: EnvConfig, count: int, reward: BoundFormula | None) -> AbstractContextManager[list[gym.Env]]:
    return open_simulators(str(config.id), simulator_kwargs(config), count, config.vectorization == "async", reward)


def _make(env_id: str, kwargs: dict[str, Any], reward: BoundFormula | None) -> gym.Env:
    return FormulaReward(make_env(env_id, kwargs), reward) if reward else make_env(env_id, kwargs)


def call_simulators(envs: Sequence[gym.Env], method: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
    """Call `reset` or `step`. `arguments` maps the index of each simulator to call to its seed or action."""
    workers = {i: env for i in arguments if isinstance(env := envs[i], Worker)}
    IN_SIMULATOR.set()
    try:
        for i, worker in workers.items():
            worker.send((method, arguments[i]))
        return {i: workers[i].receive() if i in workers else _call(envs[i], method, arguments[i]) for i in arguments}
    finally:
        IN_SIMULATOR.clear()


def _call(env: gym.Env, method: str, argument: Any) -> Any:
    """Of `info`, only the action mask and the success flag are returned, so the rest does not have to be picklable."""
    with exit_is_a_crash():
        *outcome, info = env.reset(seed=argument) if method == "reset" else env.step(argument)
    info = info if isinstance(info, dict) else {}
    success = next((bool(np.all(np.nan_to_num(info[key]))) for key in SUCCESS_KEYS if info.get(key) is not None), None)
    return *outcome, info.get("action_mask"), success


def serve() -> None:
    """The main loop of a worker process: create the simulator, and answer requests until stdin closes."""
    for number in (signal.SIGINT, signal.SIGTERM):  # the run saves itself first, and then closes its workers
        signal.signal(number, signal.SIG_IGN)
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a simulator prints must not reach the pipe

    def reply(content: object) -> None:
        replies.write(cloudpickle.dumps(content))
        replies.flush()

    try:
        env_id, kwargs, reward, registered = pickle.load(sys.stdin.buffer)
        if registered:
            gym.registry[env_id] = registered
        with _make(env_id, kwargs, reward) as env:
            reply((env.observation_space, env.action_space, env.spec))
            while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
                reply(_call(env, *pickle.load(sys.stdin.buffer)))
    except Exception as error:
        cause = f"A simulator failed in its process: {cause_of(error)}"
        with suppress(BrokenPipeError):
            reply(SimulatorCrashed(f"{cause}\n{traceback.format_exc().rstrip()}"))
