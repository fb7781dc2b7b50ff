"""The plainest kernels that reach a CPU's limits, for the probe. A thread claims one of the "parts" and repeats it."""

from edgefuse.jit.calls import Builder, Variable

CHAINS = 12  # independent sums: more than the latency of an FMA times the units that do them
UNROLLED = 8
BLOCK_BYTES = 64 * UNROLLED


def _sums(k: Builder, dtype: str, lanes: int, count: int) -> list[Variable]:
    return [k.variable(k.array("start", dtype)[at].broadcast(lanes)) for at in range(count)]


def _store_total(k: Builder, dtype: str, sums: list[Variable]) -> None:
    """Stores the sum of the accumulators, or LLVM would remove the loop as dead code."""
    total = sum((each.value for each in sums[1:]), sums[0].value)
    k.array("result", dtype).store(total, total.lanes)


def fma(k: Builder, dtype: str) -> None:
    lanes = k.target.vector_bytes // (8 if dtype == "float64" else 4)
    *sums, left, right = _sums(k, dtype, lanes, CHAINS + 2)
    with k.claim(k.integer("parts")), k.loop(0, k.integer("repeats")):
        for total in sums * UNROLLED:
            total.value = total.value.plus_product(left.value, right.value)
    _store_total(k, dtype, sums)


def stream(k: Builder, pattern: str, non_temporal: bool) -> None:
    """Reads, writes, updates or copies "count" words of each part. A copy goes to as many after them."""
    lanes = k.target.vector_bytes // 4
    count = k.integer("count")
    sums = _sums(k, "word", lanes, UNROLLED)
    with k.claim(k.integer("parts")) as part, k.loop(0, k.integer("repeats")):
        x = k.array("x", "word") + part * count * (2 if pattern == "copy" else 1)
        with k.loop(0, count, UNROLLED * lanes) as at:
            for step, total in enumerate(sums):
                here = x + at + step * lanes
                if pattern == "read":
                    total.value = total.value ^ here.load(lanes, lanes)
                    continue
                value = total.value if pattern == "write" else here.load(lanes, lanes)
                value = value | total.value if pattern == "update" else value
                into = here + count if pattern == "copy" else here
                into.stream(value) if non_temporal else into.store(value, lanes)
    _store_total(k, "word", sums)


def gather(k: Builder, width: int, ahead: int) -> None:
    """Sums "count" rows of a table for each part, and prefetches each one `ahead` rows early."""
    table = k.array("table", "float32")
    count = k.integer("count")
    lanes = min(k.target.vector_bytes // 4, 1 << (width - 1).bit_length())
    starts = range(0, width, lanes)
    together = 1 << max(1, UNROLLED // len(starts)).bit_length() - 1
    sums = _sums(k, "float32", lanes, UNROLLED)
    with k.claim(k.integer("parts")) as part, k.loop(0, count, together) as at:
        rows = k.array("rows", "int32") + part * count + at
        for step in range(together):
            for line in range(0, width, 16) if ahead else ():
                (table + rows[step + ahead] * width + line).prefetch()
            row = table + rows[step] * width
            for vector, start in enumerate(starts):
                total = sums[(step * len(starts) + vector) % UNROLLED]
                total.value = total.value + (row + start).load(lanes, min(lanes, width - start))
    _store_total(k, "float32", sums)
