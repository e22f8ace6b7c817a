"""DeepSeek-V4's time by block, which is how others publish it.

The kernels that mix the residual streams run before every block, and so mark where each begins.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import mean

from benchmark.rank.kernel_times import Kernel, Launch, charge
from benchmark.rank.report import BlockRow
from model_executor.specs.deepseek_v4 import CompressedAttentionSpec
from model_executor.specs.model import LayerSpec

MIXING, ATTENTION = "stream mixing, twice", "attention at a ratio of {}"
# From the H100 tables of ai-dynamo/aiconfigurator, for SGLang 0.5.14 and V4-Flash.
PUBLISHED_US = {MIXING: 24, ATTENTION.format(4): 259, ATTENTION.format(128): 114}


def time_by_block(
    launches: Iterable[Launch], layers: Sequence[LayerSpec], last: int, replays: int
) -> list[BlockRow]:
    """The mean time of each kind of block in the `last` layers."""
    names = []
    for layer in layers:
        assert isinstance(layer.mixer, CompressedAttentionSpec)
        names += [ATTENTION.format(layer.mixer.ratio), "experts"]
    # Each launch is renamed for its block, with the layer for its grid. The head is one more block.
    names.append("head")
    renamed, block = [], len(names) - 1
    for launch in sorted(launches, key=lambda one: one.end):
        if launch.kernel.name == "_spread_streams":
            block = (block + 1) % len(names)
        name = MIXING if launch.kernel.name.endswith("_streams") else names[block]
        renamed.append(launch._replace(kernel=Kernel(name, (block // 2,))))
    times = defaultdict[str, list[float]](list)
    for (name, (index,)), time in charge(renamed).items():
        if len(layers) - last <= index < len(layers):
            times[name].append(time.us / replays)
    return [
        BlockRow(name, mean(own), PUBLISHED_US.get(name)) for name, own in sorted(times.items())
    ]
