"""Fits transfer functions by instrumental variables, beside a separate model of the disturbances.

An output is y = Σ G(q) u + v, where each G has a delay, two poles and at most one zero. The disturbance v is an
autoregression with exogenous inputs, and only serves to whiten the equation: any G at which the instruments are
uncorrelated with v is right, whatever the controller knew. docs/model_based.md has the equations.
"""

from functools import cache
from itertools import combinations_with_replacement, pairwise, product
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import fftconvolve, lfilter

from rrl.runtime import check_stop
from rrl.world.excitation import Excitation, Signals
from rrl.world.feedback import SIGNIFICANT
from rrl.world.series import LONGEST_LAG, MAX_ROWS, WINDOWS, Series, affordable_edges, solve_normal, unexplained

LONGEST_DELAY, RESPONSE_STEPS = 64, 400
TIME_CONSTANTS, PERIODS, DAMPINGS = np.geomspace(0.7, 400, 22), np.geomspace(4, 150, 16), (0.1, 0.25, 0.45, 0.7)
PARAMETER_COST = 3.0  # in χ²: of a second pole, of an oscillation, of half a zero, and of a long delay
MAX_ACTIONS = 8  # the search takes time in proportion to the square of their number
MAX_MISFIT = 0.25  # of the χ² that the fit explains may be left over, beyond what chance leaves
DEPTHS = (1, 4, 10, WINDOWS)  # the counts of lagged windows that the disturbances' model may have
ROUNDS, CHUNKS = 3, 128  # of fitting G and v in turn; pieces of the log, whose errors are resampled as wholes


class OutputFit(NamedTuple):
    """For one output. The first of the E members is the best fit, and the others are refitted on resampled errors."""

    poles: np.ndarray  # [E, A, 2]: the denominator 1 + p₁ q⁻¹ + p₂ q⁻²
    taps: np.ndarray  # [E, A, LONGEST_DELAY + 2]: the numerator, with the delay
    significant: np.ndarray  # [A] bool
    own: np.ndarray  # the weights of v's earlier values on its next change, the latest first
    exogenous: np.ndarray  # [W, lags], likewise
    drift: float


def increments(poles: np.ndarray, taps: np.ndarray) -> np.ndarray:
    """`[RESPONSE_STEPS]`: the output's change in each step after a unit impulse. It decays even for an integrator."""
    return np.diff(lfilter(taps, [1, *poles], np.eye(1, RESPONSE_STEPS)[0]), prepend=0)


@cache
def _shapes() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The candidates for a denominator `[S, 2]`, their `increments` `[S, RESPONSE_STEPS]`, and their costs `[S]`."""
    real = [0, *np.exp(-1 / TIME_CONSTANTS), 1]
    pairs = [pair for pair in combinations_with_replacement(real, 2) if pair[0] < 1]
    roots = [np.exp(2 * np.pi / period * (1j * (1 - z**2) ** 0.5 - z)) for period, z in product(PERIODS, DAMPINGS)]
    poles = np.array([np.poly(pair)[1:].real for pair in [*pairs, *((root, root.conjugate()) for root in roots)]])
    responses = np.array([increments(it, np.ones(1)) for it in poles])
    sizes = responses.cumsum(1).cumsum(1)[:, :LONGEST_DELAY].max(1)
    return (
        poles,
        responses,
        PARAMETER_COST * ((poles[:, 1] != 0) + (poles[:, 0] ** 2 < 3.99 * poles[:, 1])) - 2 * np.log(sizes),
    )


class _Choice(NamedTuple):
    shape: int
    delay: int
    taps: int


class InstrumentalFit:
    """What all outputs share: the instruments' orthonormal lagged changes, and their products with the actions."""

    def __init__(self, series: Series, signals: Signals, excitation: Excitation, members: int, seed: int) -> None:
        sources = np.hstack([excitation.instruments, excitation.exploration])
        energy = np.square(series.windows(sources, series.rows, np.array([0, 1]))).sum(1).cumsum()
        start = int(np.argmax(energy[MAX_ROWS:] - energy[:-MAX_ROWS])) if len(energy) > MAX_ROWS else 0
        self.rows = rows = series.rows[start : start + MAX_ROWS]
        self.actions = series.actions - series.actions.mean(0, dtype=np.float64)
        self.outside, self.exogenous_count = series.history(signals.exogenous, rows), signals.exogenous.shape[1]
        self.edges, self.moved = affordable_edges(len(rows), 1), np.flatnonzero(excitation.moved)
        self.outside_edges, self.gram = affordable_edges(len(rows), self.exogenous_count), self.outside.T @ self.outside
        self.lagged = np.maximum(rows[:, None] - 1 - self.edges, series.first[rows, None])
        edges = affordable_edges(4 * len(rows), sources.shape[1])
        lagged = unexplained(self.outside, series.windows(sources, rows, edges))
        sizes, axes = np.linalg.eigh(lagged.T @ lagged)
        kept = sizes > 1e-7 * sizes.max(initial=0)
        self.instruments = lagged @ (axes[:, kept] / sizes[kept] ** 0.5)  # [rows, I]
        # For each action that was moved, `[I, lags]`: the instruments times that action some steps earlier.
        self.products: list[Any] = []
        lags = np.arange(LONGEST_LAG + LONGEST_DELAY + RESPONSE_STEPS + 1)
        for entry in self.moved:
            parts = np.array_split(np.arange(len(rows)), 1 + len(rows) // 4096)
            earlier = sliding_window_view(np.pad(self.actions[:, entry], (len(lags) - 1, 0)), len(lags))[:, ::-1]
            self.products.append(sum(self.instruments[it].T @ earlier[rows[it]] for it in parts))
        self.signs, self.members = np.random.default_rng(seed).normal(size=(CHUNKS, 4 * members)), members
        self.chunks = np.arange(CHUNKS + 1) * len(rows) // CHUNKS

    def fit(self, output: np.ndarray, tests: int) -> OutputFit:
        """`output` is `[N]`, and one of `tests` that are tried."""
        size, rows = self.actions.shape[1], self.rows
        poles, taps = np.zeros((self.members, size, 2)), np.zeros((self.members, size, LONGEST_DELAY + 2))
        significant, threshold = np.zeros(size, bool), SIGNIFICANT**2 + 2 * np.log(tests)
        output = output.astype(np.float64)
        for round_ in range(ROUNDS + 1):
            check_stop()
            disturbance = output.copy()
            for entry in np.flatnonzero(taps[0].any(1)):
                response = fftconvolve(self.actions[:, entry], increments(poles[0, entry], taps[0, entry]))
                disturbance -= response[: len(output)].cumsum()
            is_last = round_ == ROUNDS or not self.instruments.size or bool(round_ and not taps.any())
            change, windows = disturbance[rows] - disturbance[rows - 1], -np.diff(disturbance[self.lagged])
            outside, own = self._disturbance_model(windows, change, is_last)
            if is_last:
                break
            whitening = np.append(1, -np.repeat(own, np.diff(self.edges)))
            whitened = output[rows] - output[rows - 1] + np.diff(output[self.lagged]) @ own
            errors = change - self.outside @ outside - windows @ own
            by_chunk = [errors[start:stop] @ self.instruments[start:stop] for start, stop in pairwise(self.chunks)]
            noise = np.transpose(by_chunk) @ self.signs  # [I, draws]
            # In the first round the errors still hold the effect itself, which would look like noise at the very moves.
            unit = max(float(np.sqrt(np.mean(np.square(noise if round_ else errors)))), 1e-7)
            target = self.instruments.T @ whitened / unit
            poles[:], taps[:], significant[:] = 0, 0, False
            if target @ target < len(target) / 2 + threshold:  # no more than chance, so the search is saved
                continue
            designs = [_design(it / unit, whitening) for it in self.products]
            left = _misfit(designs, target, best := _search(designs, target, [None] * len(designs)))
            drops = np.array(
                [_misfit(designs, target, _search(designs, target, best, at)) - left for at in range(len(best))]
            )
            fits = left - len(target) < MAX_MISFIT * (target @ target - left) + SIGNIFICANT * (2 * len(target)) ** 0.5
            # The first round whitens by the output itself, which hides a part of the effect.
            significant[self.moved] = is_clear = (fits & (drops > threshold)) if round_ else drops > threshold / 2
            for member in range((self.members if round_ == ROUNDS - 1 else 1) * is_clear.any()):
                own_target = target + noise[:, member] / unit * bool(member)
                choices = _search(designs, own_target, best) if member else best
                # An effect that is too weak to show its own dynamics gets those of the clearest one.
                choices = [
                    it if clear else choices[drops.argmax()] for it, clear in zip(choices, is_clear, strict=True)
                ]
                found = iter(np.linalg.lstsq(_columns(designs, choices), own_target)[0])
                for entry, (shape, delay, count) in zip(self.moved, filter(None, choices), strict=True):
                    poles[member, entry] = _shapes()[0][shape]
                    taps[member, entry, delay : delay + count] = [next(found) for _ in range(count)]
        count = self.exogenous_count
        exogenous = _on_levels(outside[1 + count :].reshape(count, len(self.outside_edges) - 1), self.outside_edges)
        exogenous[:, 0] += outside[1 : 1 + count]
        return OutputFit(poles, taps, significant, _on_levels(own[None], self.edges)[0], exogenous, outside[0])

    def _disturbance_model(self, windows: np.ndarray, change: np.ndarray, prune: bool) -> list[np.ndarray]:
        """The weights of the exogenous history, and of the disturbance's own `windows`, on its next `change`.

        A daily schedule's old values say the same as its recent ones. So `prune` drops the lags that BIC rejects.
        """
        cross, count, size = self.outside.T @ windows, self.exogenous_count, len(self.gram)
        gram = np.block([[self.gram, cross], [cross.T, windows.T @ windows]])
        moments, lags = np.append(change @ self.outside, change @ windows), np.arange(windows.shape[1])
        depth = np.concatenate([np.full(1 + count, -1), np.tile(np.arange(len(self.outside_edges) - 1), count), lags])
        is_own, fits = np.arange(len(gram)) >= size, []
        for outside, own in product(DEPTHS, DEPTHS) if prune else [(WINDOWS, WINDOWS)]:
            kept, weights = depth < np.where(is_own, own, outside), np.zeros(len(gram))
            weights[kept] = solve_normal(gram[kept][:, kept], moments[kept])
            left = max(change @ change - weights @ moments, 1e-12)
            fits.append((len(change) * np.log(left) + kept.sum() * np.log(len(change)), weights))
        return np.split(min(fits, key=lambda it: it[0])[1], [size])


def _design(products: np.ndarray, whitening: np.ndarray) -> np.ndarray:
    """`[delays, S, I]`: the instruments times the whitened response of each shape at each delay."""
    whitened = fftconvolve(products, whitening[None, ::-1], "valid", axes=1)
    by_delay = sliding_window_view(whitened, RESPONSE_STEPS, axis=1)[:, : LONGEST_DELAY + 2]
    return _shapes()[1] @ np.ascontiguousarray(by_delay.transpose(1, 2, 0))


def _on_levels(weights: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """From weights `[C, windows]` on changes between the `edges`, to weights `[C, lags]` on the values themselves."""
    found = np.zeros((len(weights), edges[-1] + 1))
    found[:, edges] = np.diff(weights, prepend=0, append=0)
    return found


def _columns(designs: list[np.ndarray], choices: list[_Choice | None]) -> np.ndarray:
    chosen = (design[it.delay :][: it.taps, it.shape] for design, it in zip(designs, choices, strict=True) if it)
    return np.vstack([designs[0][0, :0], *chosen]).T


def _misfit(designs: list[np.ndarray], target: np.ndarray, choices: list[_Choice | None]) -> float:
    """χ², with the best taps for these `choices`."""
    columns = _columns(designs, choices)
    return float(np.square(target - columns @ np.linalg.lstsq(columns, target)[0]).sum())


def _search(
    designs: list[np.ndarray], target: np.ndarray, start: list[_Choice | None], skip: int | None = None
) -> list[_Choice | None]:
    """The best choice for each action in turn, given the others'. The action `skip` gets no effect."""
    choices = [None if at == skip else it for at, it in enumerate(start)]
    sweeps = 2 if len(designs) == 2 or (len(designs) > 2 and not all(start)) else 1
    for at in [at for at in range(len(designs)) if at != skip] * sweeps:
        others = np.linalg.qr(_columns(designs, [*choices[:at], None, *choices[at + 1 :]]))[0]
        design, shared = designs[at], designs[at] @ others
        along = design @ (target - others @ (others.T @ target))
        lengths = (whole := np.einsum("dsi,dsi->ds", design, design)) * (1 + 1e-9) - np.square(shared).sum(-1) + 1e-30
        overlap = np.einsum("dsi,dsi->ds", design[:-1], design[1:]) - (shared[:-1] * shared[1:]).sum(-1)
        one_tap, ratio = (along**2 / lengths)[:-1], overlap / lengths[:-1]
        second = (along[1:] - ratio * along[:-1]) ** 2 / np.maximum(
            lengths[1:] - ratio * overlap, 1e-9 * whole[1:] + 1e-30
        )
        scores = np.stack([one_tap, one_tap + second - 2 * PARAMETER_COST]) - _shapes()[2]
        # As in a marginal likelihood, a shape whose size the log would pin down more tightly needs more evidence.
        scores -= np.log(lengths[:-1].clip(min=1e-30)) + PARAMETER_COST * np.log1p(
            np.arange(len(one_tap))[:, None] / 16
        )
        taps, delay, shape = np.unravel_index(scores.argmax(), scores.shape)
        choices[at] = _Choice(int(shape), int(delay), int(taps) + 1)
    return choices
