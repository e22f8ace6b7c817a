"""SGLang's router can build wrong addresses, so it runs only where it can reach just loopback."""

from pathlib import Path

from isolation import run_isolated


def test_sglangs_own_router():
    run_isolated(Path(__file__).with_name("behind_a_router.py"))
