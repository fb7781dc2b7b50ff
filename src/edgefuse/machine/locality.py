"""The effective working set of a sequence of gathered rows, for the profiler and for frozen plans.

A row's reuse distance is the number of other rows read since it was last read. Random rows of a table of N have
distances spread evenly from 0 to N, and that is what the probe measures. So if some share of a sequence's reads
has distances at least as long as those, that share takes at least as long as random rows of that table.
"""

import numpy as np

_SAMPLED_READS = 1 << 18
_MIN_REUSES = 64
_SHARES = (1.0, 0.75, 0.5, 0.25, 0.1)
_QUANTILES = np.array([0.2, 0.4, 0.6, 0.8, 0.95])


def tables(ids: np.ndarray) -> list[tuple[float, float]]:
    """Pairs of a share of the reads, and the size in rows of a table whose random reads cost as much."""
    positions = np.arange(len(ids)) if len(ids) <= _SAMPLED_READS else _sampled_positions(ids)
    positions = positions[np.argsort(ids[positions], kind="stable")]
    gaps = np.sort(np.diff(positions)[np.diff(ids[positions]) == 0])
    if len(gaps) < _MIN_REUSES:
        return [(1.0, 1.0)]
    # The distinct rows among t reads: each read adds one if its row's last use lies further back.
    new_share = 1 - np.arange(len(gaps)) / len(positions)
    distances = np.cumsum(np.diff(gaps, prepend=0) * new_share)
    found = [(1.0, 1.0)]
    reused = len(gaps) / len(positions)  # first reads do not count, since they may be sequential
    for share in _SHARES:
        far = distances[int(len(distances) * (1 - share)) :]
        rows = min((np.quantile(far, _QUANTILES) / _QUANTILES).min(), far[-1])
        found.append((share * reused, float(rows)))
    return found


def _sampled_positions(ids: np.ndarray) -> np.ndarray:
    """The positions of every read of a random choice of rows."""
    chosen = np.random.default_rng(0).random(1 << 20) < max(_SAMPLED_READS / len(ids), 1 / 64)
    blocks = range(0, len(ids), 1 << 22)
    found = [
        at + np.flatnonzero(chosen[ids[at : at + (1 << 22)].astype(np.int64) & (len(chosen) - 1)])
        for at in blocks
    ]
    return np.concatenate(found)
