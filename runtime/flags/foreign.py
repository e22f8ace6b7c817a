"""SGLang's flags that Lockstep lacks. Each is either ignored or refused, and always by name."""

import argparse
import logging
from collections.abc import Collection
from typing import Any

from runtime.flags import foreign_names as names

logger = logging.getLogger(__name__)
# Values that pick one of SGLang's own kernels or loaders.
ATTENTION_KERNELS = """
    aiter ascend cutedsl_mla cutlass_mla dsa dsv4 fa3 fa4 flashmla flex_attention hpc_ops intel_amx
    intel_xpu mlu nsa qsa torch_native trtllm_mha trtllm_mla wave
""".split()  # noqa: SIM905
SAFETENSORS_LOADERS = ("fastsafetensors", "instanttensor", "runai_streamer")


def _note_ignored(flags: argparse.Namespace, flag: str) -> None:
    if flag not in flags.ignored_flags:
        flags.ignored_flags = [*flags.ignored_flags, flag]


class _Ignored(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        _note_ignored(namespace, self.option_strings[0])


class _Refused(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        name = self.option_strings[0].removeprefix("--")
        idle = names.IDLE_VALUES.get(name, ())
        if not (values and set(values) <= set(idle)):
            only = f", except as {' or '.join(map(repr, idle))}" if idle else ""
            advice = f" ({names.ADVICE[name]})" if name in names.ADVICE else ""
            parser.error(f"{flag} is not supported{only}{advice}")
        _note_ignored(namespace, f"--{name}")


class OwnOrAuto(argparse.Action):
    """Stores one of the `own` choices. Any of the `foreign` ones is ignored, and stores `auto`."""

    def __init__(self, own: Collection[str], foreign: Collection[str], **options: Any) -> None:
        super().__init__(metavar=f"{{{','.join(own)}}}", **options)
        self._own, self._foreign = own, foreign

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if value in self._foreign:
            _note_ignored(namespace, f"{flag} {value}")
            value = "auto"
        elif value not in self._own:
            raise argparse.ArgumentError(self, f"expected one of {self.metavar}, got {value!r}")
        setattr(namespace, self.dest, value)


def add_foreign_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(ignored_flags=[])
    kinds: list[tuple[str, type[argparse.Action], Any]] = [
        (names.IGNORED_SWITCHES, _Ignored, 0),
        (" ".join(f"no-{name}" for name in names.NEGATABLE.split()), _Ignored, 0),
        (names.IGNORED_WITH_A_VALUE, _Ignored, 1),
        (names.IGNORED_WITH_A_LIST, _Ignored, "+"),
        (" ".join([names.REFUSED, *names.IDLE_VALUES]), _Refused, "*"),
    ]
    hidden = argparse.SUPPRESS
    # A group, because the parser's own `add_argument` builds a help formatter for every flag.
    group = parser.add_argument_group()
    for listed, action, nargs in kinds:
        for name in listed.split():
            group.add_argument(f"--{name}", action=action, nargs=nargs, default=hidden, help=hidden)


def describe_ignored(flags: argparse.Namespace) -> str | None:
    if not flags.ignored_flags:
        return None
    return f"Lockstep does not need these flags, and ignores them: {', '.join(flags.ignored_flags)}"


def log_ignored(flags: argparse.Namespace) -> None:
    if line := describe_ignored(flags):
        logger.warning(line)
