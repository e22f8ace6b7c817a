import gc
import os
import signal
from functools import cache

import pytest
import torch
from forks import FORKS

from launch import local

# Tests run several rank processes on few cores, where extra threads only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit it.
signal.signal(signal.SIGINT, signal.default_int_handler)
HAS_GPU = torch.cuda.device_count() > 0
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_addoption(parser):
    parser.addoption("--no-forks", action="store_true", help="start every process afresh")


def pytest_configure(config):
    FORKS.environment = dict(os.environ)
    local.start_process = FORKS.start_rank
    config.add_cleanup(FORKS.close)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A hook and not a fixture, so that it also precedes the fixtures that a module shares."""
    FORKS.allowed = not (item.config.option.no_forks or item.get_closest_marker("no_forks"))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def release_gpu_memory(request):
    """Torch's cache would otherwise keep a test's memory from the next test's rank processes."""
    yield
    if request.node.get_closest_marker("gpu") and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("llama") is a random checkpoint of that family, with its transformers model."""
    from tiny_models import save_tiny_model

    return cache(lambda name: save_tiny_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def tiny_fp8(tmp_path_factory):
    """The same in FP8, with transformers' model of the dequantised weights."""
    from fp8_models import RAGGED, save_fp8_model

    return cache(lambda name: save_fp8_model(name, tmp_path_factory.mktemp(name), **RAGGED[name]))


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A tiny model that has a tokenizer too."""
    from talker import save_talker

    return save_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="session")
def smollm():
    """The real SmolLM2-135M-Instruct in transformers, in float32."""
    from server_process import SMOLLM
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).eval()


@pytest.fixture(scope="session")
def smollm_tokenizer():
    from server_process import SMOLLM
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOLLM)
