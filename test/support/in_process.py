"""One rank inside the test's own process, for tests that look at its tensors or its calls."""

from distributed.network import Network, Rendezvous
from model_executor.startup.devices import open_rank
from model_executor.startup.sequence import start_executor
from runtime.flags.config import read_config
from runtime.flags.parser import flags_from_keywords
from scheduler.requests import Sampling
from scheduler.step_plan import Admission, PageRun, PrefillChunk, StepPlan


def config_for(path, **keywords):
    return read_config(flags_from_keywords({"model_path": path, **keywords}))


def start(path, **keywords):
    """The executor and its page count."""
    config = config_for(path, **keywords)
    folders = [path, keywords.get("speculative_draft_model_path", path)][: len(config.models)]
    if keywords.get("load_format") == "dummy":
        folders = [None] * len(folders)
    return start_executor(open_rank(config, 0, Rendezvous(Network(), "", 1)), folders)


def run_step(executor, plan):
    """Run a plan that was made by hand. Each of its pages stands for one of every layer table."""
    tables = len(executor.config.limits.table_windows)
    plan.page_runs = [
        PageRun(new.request_index, table, 0, tuple((one - 1) * tables + table for one in new.pages))
        for new in plan.admissions
        for table in range(1, tables + 1)
    ]
    return executor.run(plan, [plan.counts], read=True).wait()


def prefill(prompts, pages):
    """A step that admits greedy requests to indices 1, 2 and so on, and prefills them whole."""
    plan = StepPlan()
    for index, (prompt, own) in enumerate(zip(prompts, pages, strict=True), start=1):
        plan.admissions.append(
            Admission(index, own, len(prompt), len(prompt) + 9, Sampling(), (), 0)
        )
        plan.chunks.append(PrefillChunk(index, 0, prompt, True))
    return plan
