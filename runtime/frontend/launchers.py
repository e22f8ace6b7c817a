"""From the flags to a way of starting ranks: on this node, on several, or on Ray."""

import os
from argparse import Namespace
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from distributed.errors import StartupError
from distributed.network import split_address
from distributed.topology import Topology
from launch.cluster import Cluster
from launch.fingerprint import software_fingerprint
from launch.head_node import HeadLauncher
from launch.launcher import Launcher
from launch.local import LocalLauncher
from runtime.flags.config import locations_of, topology_of
from runtime.flags.parser import KEY_FLAGS

SECRET_VARIABLE = "LOCKSTEP_SECRET"
SHORTEST_SECRET = 16
# The flags that may differ between nodes. API keys are included, so that no refusal prints one.
NODE_FLAGS = (
    *("node_rank", "host", "port", "log_level", "config", "time_collectives", "ignored_flags"),
    *("dist_init_addr", "dist_secret_file", "dist_timeout", *KEY_FLAGS),
    *("log_requests", "log_requests_level", "log_requests_format", "log_requests_target"),
    *("allowed_origins", "enable_trace", "otlp_traces_endpoint"),
)


def choose_launcher(
    flags: Namespace,
    topology: Topology,
    on_failure: Callable[[str], None],
    on_drain: Callable[[], None],
) -> Launcher:
    if flags.use_ray:
        if find_spec("ray") is None:
            raise StartupError("--use-ray needs ray: install the `ray` extra")
        # Ray's signal handler would abort this process 3 s into a drain. Disable it before import.
        os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"
        from launch.ray_actors import RayLauncher

        wants_gpus = None if flags.device == "auto" else flags.device == "cuda"
        return RayLauncher(
            topology.rank_count, topology.attn_tp_size, wants_gpus, flags.dist_timeout, on_failure
        )
    if flags.nnodes > 1:
        return HeadLauncher(cluster_of(flags), on_failure, on_drain)
    return LocalLauncher(locations_of(flags, topology), on_failure)


def cluster_of(flags: Namespace) -> Cluster:
    fingerprint = software_fingerprint() | {
        f"--{name.replace('_', '-')}": repr(value)
        for name, value in vars(flags).items()
        if name not in NODE_FLAGS
    }
    if flags.dist_init_addr is None:
        raise StartupError("--nnodes needs --dist-init-addr, a HOST:PORT on node 0")
    host, port = split_address(flags.dist_init_addr)
    locations = locations_of(flags, topology_of(flags))
    return Cluster(
        host, port, _read_secret(flags.dist_secret_file), flags.dist_timeout, locations, fingerprint
    )


def _read_secret(path: str | None) -> str:
    try:
        text = Path(path).read_text("utf-8-sig") if path else os.environ.get(SECRET_VARIABLE, "")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--dist-secret-file must be a file of UTF-8 text: {error}") from error
    if len(secret := text.strip()) < SHORTEST_SECRET:
        raise StartupError(
            f"--nnodes needs the same secret of {SHORTEST_SECRET} or more characters on every "
            f"node, in --dist-secret-file or ${SECRET_VARIABLE}; `openssl rand -hex 32` makes one"
        )
    return secret
