"""Logging for the front end and the ranks."""

import logging

from launch.packages import SERVER_PACKAGES


def configure_logging(level: str, source: str) -> None:
    """Send this project's logs to stderr, leaving a host program's own loggers alone."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"[%(asctime)s {source}] %(message)s", "%H:%M:%S"))
    for package in SERVER_PACKAGES:
        logger = logging.getLogger(package)
        logger.setLevel(level.upper())
        logger.handlers = [handler]
        logger.propagate = False
