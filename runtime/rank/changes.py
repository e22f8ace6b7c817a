"""Lets a rank's main loop run a command, such as a weight update, and answers the front end."""

from model_executor.executor import Executor
from model_executor.startup.devices import RankContext
from model_executor.updates.updater import Refused, Updater
from runtime.messages import Change, Changed
from runtime.rank.heartbeat import HeartbeatThread


class Changes:
    def __init__(
        self, context: RankContext, executor: Executor, heartbeat: HeartbeatThread
    ) -> None:
        self._rank = context.rank
        self._heartbeat = heartbeat
        decoders = [model.decoder for model in executor.models]
        self._updater = Updater(context, decoders, heartbeat.busy)

    def handle(self, message: Change) -> Changed:
        """As at start-up, reading files has no time limit. Waiting for a trainer has its own."""
        error = None
        with self._heartbeat.idle():
            try:
                self._updater.run(message.command)
            except Refused as refusal:
                error = str(refusal)
        return Changed(self._rank, error, self._updater.problem)
