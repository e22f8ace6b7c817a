"""Starting Ray inside the namespaces that `test_ray.py` makes, with a home of its own."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from isolation import raise_loopback

START = ["ray", "start", "--node-ip-address=127.0.0.1", "--object-store-memory=80000000"]


def run(*command, check=True, **variables):
    arguments, environment = [str(part) for part in command], os.environ | variables
    result = subprocess.run(arguments, capture_output=True, text=True, env=environment, cwd="/")
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


@contextmanager
def isolated_home():
    raise_loopback()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        os.environ.update(HOME=home, PATH=path, RAY_TMPDIR=home, RAY_USAGE_STATS_ENABLED="0")
        os.environ["RAY_AUTH_MODE"] = "token"
        run("ray", "get-auth-token", "--generate")
        yield
