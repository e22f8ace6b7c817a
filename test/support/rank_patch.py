"""Changes what ranks do, through a `sitecustomize` on the import path that they inherit."""

import os
import textwrap


def patched_ranks(folder, code):
    """The environment for a server whose ranks first run `code`, which can read `rank`."""
    (folder / "sitecustomize.py").write_text(
        "import sys\nif 'launch.rank_process' in sys.orig_argv:\n"
        + textwrap.indent(f"rank = int(sys.orig_argv[-1])\n{code}", "    ")
    )
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
