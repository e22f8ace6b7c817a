"""Fetches a tokenizer's files, and loads them with transformers."""

import inspect
import json
from pathlib import Path
from typing import Any

from distributed.errors import StartupError
from model_executor.weights.checkpoint import CONFIG_FILE, fetch, resolve_commit

_ADVICE = "pass --tokenizer-path or --skip-tokenizer-init"
_MAIN_FILES = ["tokenizer*.json", "chat_template.jinja", "additional_chat_templates/*.jinja"]
# transformers reads these only if tokenizer_config.json does not list the added tokens.
_ADDED_TOKEN_FILES = ["special_tokens_map.json", "added_tokens.json"]
# A tokenizer that is not loaded from tokenizer.json builds its vocabulary from these.
_VOCABULARY_FILES = ["tokenizer.model*", "*tiktoken*", "vocab.*", "merges.txt"]


def fetch_tokenizer(path: str, commit: str | None = None, trust_remote_code: bool = False) -> Path:
    """Fetch only the files that will be read, because an offline cache may lack the others."""
    commit = commit or resolve_commit(path, None, _MAIN_FILES)
    folder = fetch(path, _MAIN_FILES, commit)
    settings, more = read_settings(folder), []
    if "added_tokens_decoder" not in settings:
        more += _ADDED_TOKEN_FILES
    from_json = _loads_from_json(folder, trust_remote_code)
    if not (from_json and settings.get("tokenizer_class")):
        more.append(CONFIG_FILE)
    if not from_json:
        more += _VOCABULARY_FILES
        if trust_remote_code:
            more.append("*.py")
    return fetch(path, _MAIN_FILES + more, commit) if more else folder


def load_pretrained(folder: Path, trust_remote_code: bool) -> Any:
    """The transformers tokenizer in `folder`."""
    import transformers  # This takes seconds, so it is done while the ranks start.

    # Given only a config.json, transformers would build a tokenizer with no vocabulary.
    if not any(any(folder.glob(name)) for name in ("tokenizer*", "vocab.*")):
        raise StartupError(f"{folder} has no tokenizer files; {_ADVICE}")
    # `AutoTokenizer` rebuilds a tokenizer from its declared class, which some checkpoints get
    # wrong. `TokenizersBackend` takes tokenizer.json as it is.
    from_json = _loads_from_json(folder, trust_remote_code)
    is_own_code = "auto_map" in read_settings(folder) and (folder / "tiktoken.model").exists()
    if is_own_code and not (from_json or trust_remote_code):
        # Only that code knows how to cut a text into words, and transformers would guess.
        raise StartupError(f"the tokenizer in {folder} is a program; pass --trust-remote-code")
    loader: Any = transformers.TokenizersBackend if from_json else transformers.AutoTokenizer
    try:
        tokenizer = loader.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if from_json:
            _name_default_tokens(tokenizer, folder)
    except Exception as error:  # Each kind of damaged file raises a different exception.
        raise _cannot_load(folder, error) from error
    return tokenizer


def read_settings(folder: Path) -> dict[str, Any]:
    """The contents of tokenizer_config.json, which is optional."""
    path = folder / "tokenizer_config.json"
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise _cannot_load(path, error) from error


def _name_default_tokens(tokenizer: Any, folder: Path) -> None:
    """Take the special tokens that no file names, such as EOS, from the tokenizer's class."""
    declared = _declared_class(folder)
    if declared is None:
        return
    for role, parameter in inspect.signature(declared.__init__).parameters.items():
        if role in tokenizer.SPECIAL_TOKENS_ATTRIBUTES and role not in tokenizer.init_kwargs:
            token = parameter.default
            # A token that tokenizer.json lacks is not added: the model has no embedding for it.
            if (
                isinstance(token, str)
                and tokenizer.backend_tokenizer.token_to_id(token) is not None
            ):
                setattr(tokenizer, role, token)


def _declared_class(folder: Path) -> Any:
    """The class that the tokenizer's config names, or else the model's. None if it is unknown."""
    from transformers.models.auto import tokenization_auto as auto

    name = read_settings(folder).get("tokenizer_class")
    if not name and (folder / CONFIG_FILE).exists():
        config = json.loads((folder / CONFIG_FILE).read_bytes())
        usual = auto.TOKENIZER_MAPPING_NAMES.get(config.get("model_type"))
        name = config.get("tokenizer_class") or usual
    return auto.tokenizer_class_from_name(name.removesuffix("Fast")) if name else None


def _loads_from_json(folder: Path, trust_remote_code: bool) -> bool:
    has_own_code = trust_remote_code and "auto_map" in read_settings(folder)
    return (folder / "tokenizer.json").exists() and not has_own_code


def _cannot_load(path: Path, error: Exception) -> StartupError:
    cause = " ".join(str(error).split())
    return StartupError(f"cannot load the tokenizer in {path}: {cause}; {_ADVICE}")
