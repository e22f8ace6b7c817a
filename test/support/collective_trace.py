"""Records each collective that rank processes run, or capture into a graph.

`tracing` puts a `sitecustomize` on the import path that ranks inherit, which calls `install`.
"""

import json
import sys
from pathlib import Path


def tracing(folder, monkeypatch):
    """Returns a function that reads what has been traced so far."""
    (folder / "sitecustomize.py").write_text(
        f"import collective_trace\ncollective_trace.install({str(folder)!r})\n"
    )
    monkeypatch.syspath_prepend(folder)
    return lambda: [
        json.loads(line)
        for path in folder.glob("*.jsonl")
        for line in path.read_text().splitlines()
    ]


def install(folder):
    import torch.distributed as dist

    from distributed.collectives import RankSet

    def traced(name, original):
        def collective(self, *tensors):
            if self.size > 1 and (runner := _current_runner()):
                whole = tensors[-1]  # What is reduced, or gathered into.
                record = {
                    "runner": runner,
                    "op": name,
                    "ranks": dist.get_process_group_ranks(self.process_group),
                    "shape": list(whole.shape),
                    "buffer_rows": whole.untyped_storage().nbytes() // whole[0].nbytes,
                }
                with Path(folder, f"{dist.get_rank()}.jsonl").open("a") as file:
                    print(json.dumps(record), file=file)
            return original(self, *tensors)

        return collective

    for name in ("all_reduce", "all_gather", "reduce_scatter"):
        setattr(RankSet, name, traced(name, getattr(RankSet, name)))


def _current_runner():
    """The runner whose pass is innermost on the stack, marked unless it is inside its graph."""
    frame, innermost, in_graph = sys._getframe(), None, False
    while frame := frame.f_back:
        owner = frame.f_locals.get("self")
        if type(owner).__name__ in ("DecodePass", "MixedPass"):
            innermost = innermost or owner
            in_graph |= frame.f_code.co_name in ("_static_forward", "_segments")
    return innermost and innermost.runner.plan.runner + ("" if in_graph else " (eager)")
