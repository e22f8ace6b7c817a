"""Peak GPU memory as the driver reports it, which counts everything on a GPU."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from tempfile import TemporaryFile

QUERY = [
    "nvidia-smi",
    "--query-gpu=memory.used,memory.total,name",
    "--format=csv,noheader,nounits",
    "--loop-ms=250",
]


@dataclass
class PeakMemory:
    """The fullest GPU's. Both stay None on a machine with no GPU."""

    gpu: str | None = None
    fraction: float | None = None


@contextmanager
def watch_peak_memory() -> Iterator[PeakMemory]:
    """The figures are filled in on leaving."""
    peak = PeakMemory()
    if shutil.which(QUERY[0]) is None:
        yield peak
        return
    with TemporaryFile("w+") as samples:
        with subprocess.Popen(QUERY, stdout=samples) as sampler:
            try:
                yield peak
            finally:
                sampler.terminate()
        samples.seek(0)
        rows = [line.strip().split(", ", 2) for line in samples if line.count(", ") >= 2]
    if readings := [(int(used) / int(total), name) for used, total, name in rows if used.isdigit()]:
        peak.fraction, peak.gpu = max(readings)


def used_gib() -> float:
    """The memory in use now, over all GPUs. It is 0 on a machine with none."""
    if shutil.which(QUERY[0]) is None:
        return 0
    rows = subprocess.run(QUERY[:-1], capture_output=True, text=True, check=True).stdout
    readings = (row.partition(",")[0] for row in rows.splitlines())
    return sum(int(used) for used in readings if used.isdigit()) / 1024
