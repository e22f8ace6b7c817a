"""From the `--speculative-` flags to a draft's spec. Each kind of draft reads its own flags."""

from argparse import Namespace

from distributed.errors import StartupError
from model_executor.specs.model import ModelSpec
from model_executor.speculative.kinds import DRAFT_KINDS, Draft
from model_executor.speculative.spec import DraftFlags
from model_executor.weights.checkpoint import CONFIG_FILES, fetch, listed_tensors


def check_draft_flags(flags: Namespace) -> None:
    """Refuse what is wrong whatever the models are."""
    algorithm, own = flags.speculative_algorithm, _draft_flags(flags)
    given = [name for name, value in own._asdict().items() if value]
    if algorithm is None:
        if given or flags.speculative_adaptive:
            raise StartupError("the --speculative flags need --speculative-algorithm")
        return
    kind = DRAFT_KINDS[algorithm]
    for name in given:
        if name not in kind.flags:
            raise StartupError(
                f"--speculative-{name.replace('_', '-')} does not apply to "
                f"--speculative-algorithm {algorithm}"
            )
    kind.check_flags(own)


def read_draft(flags: Namespace, target: ModelSpec, context_length: int) -> Draft | None:
    if flags.speculative_algorithm is None:
        return None
    if target.streams and flags.speculative_algorithm != "STANDALONE":
        raise StartupError(
            f"--speculative-algorithm {flags.speculative_algorithm} is not supported for "
            "DeepSeek-V4, since no draft reads its residual streams; only STANDALONE is"
        )
    path, commit = draft_checkpoint(flags)
    own = _draft_flags(flags)
    if own.draft_model_path == flags.model_path and commit == flags.revision:
        own = own._replace(draft_model_path=None)
    kind = DRAFT_KINDS[flags.speculative_algorithm]
    draft = kind.read(own, fetch(path, CONFIG_FILES, commit), target, context_length)
    # A draft that shares a checkpoint would be found absent only after the target had loaded.
    if (prefix := draft.model.spec.naming.only_prefix) and flags.load_format != "dummy":
        names = listed_tensors(path, commit)
        if names and not any(name.startswith(prefix) for name in names):
            raise StartupError(
                f"config.json declares an MTP layer, but {path} has no tensors under {prefix!r}"
            )
    return draft


def draft_checkpoint(flags: Namespace) -> tuple[str, str | None]:
    """The draft's folder or hub name, and its commit. With no path, it lies in the target's."""
    if flags.speculative_draft_model_path is None:
        return flags.model_path, flags.revision
    return flags.speculative_draft_model_path, flags.speculative_draft_model_revision


def _draft_flags(flags: Namespace) -> DraftFlags:
    return DraftFlags(*(getattr(flags, f"speculative_{name}") for name in DraftFlags._fields))
