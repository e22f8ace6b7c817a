"""One rank inside the test's own process, for tests that look at its tensors or its calls."""

from msgspec.structs import replace

from distributed.agreement import StepNeed
from model_executor.models.registry import read_model_spec
from model_executor.startup import start_executor
from runtime.config import executor_config
from runtime.flags import flags_from_keywords


def config_for(path, **keywords):
    flags = flags_from_keywords({"model_path": path, **keywords})
    config = executor_config(flags, read_model_spec(path))
    return config if flags.load_format == "dummy" else replace(config, checkpoint=str(path))


def start(path, **keywords):
    """The executor and its page count."""
    return start_executor(config_for(path, **keywords), 0, "")


def run_step(executor, plan):
    shape = executor.decide([StepNeed(plan.token_count, uniform=not plan.chunks)])
    return executor.submit(plan, shape).wait()
