import signal
import subprocess
import sys

import pytest

SCRIPT = """
import signal, sys, time
from benchmark.settings import clean_exit

class Finalised:
    def __del__(self):
        signal.raise_signal(int(sys.argv[1]))

with clean_exit():
    Finalised()
    time.sleep(20)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_lands_in_a_finaliser_still_ends_the_run(number):
    command = [sys.executable, "-c", SCRIPT, str(int(number))]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (130, "Interrupted\n")
