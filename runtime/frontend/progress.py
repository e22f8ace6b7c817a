"""A progress bar for one of `Engine`'s calls."""

import time

from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from runtime.frontend.generation import Job


def progress_bar(job: Job) -> Live:
    """A context manager that draws `job` on stderr. Its own thread reads the job's counts."""
    bar = Progress(BarColumn(), MofNCompleteColumn(), "{task.description}", TimeElapsedColumn())
    task = bar.add_task("", total=len(job.generations))

    def draw() -> Progress:
        rate = job.completion_tokens / (time.monotonic() - job.started)
        bar.update(task, completed=job.ended, description=f"requests, {rate:,.0f} tokens/s")
        return bar

    console = Console(stderr=True)
    return Live(console=console, get_renderable=draw, redirect_stdout=False, redirect_stderr=False)
