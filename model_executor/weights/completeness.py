"""Checks that a checkpoint has exactly the tensors that a model declares."""

from collections.abc import Collection, Mapping
from pathlib import Path

from distributed.errors import StartupError
from model_executor.specs.parameters import Parameter, TensorSpec
from model_executor.state import cache_scales
from model_executor.weights.stored_tensors import StoredTensor

HARMLESS_SUFFIXES = (
    # Old checkpoints store rotary tables, which follow from the config.
    *("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"),
    # Only an FP8 cache reads the scales of keys and values.
    *cache_scales.SUFFIXES,
    # Queries and attention probabilities are never rounded, so their scales have no use.
    *(".q_scale", ".prob_scale"),
)


class ExpectedTensors:
    """The tensors of all ranks, so that every rank accepts or refuses a checkpoint alike."""

    def __init__(self) -> None:
        self._tensors: dict[str, TensorSpec] = {}
        self._optional: set[str] = set()
        self._together: dict[str, tuple[str, ...]] = {}
        self.matrices: set[str] = set()  # The tensors of parameters that are `is_matrix`.

    def add(self, prefix: str, parameter: Parameter) -> None:
        name, shape = prefix + parameter.name, parameter.shape
        names = [name]
        if parameter.experts and "{}" in name:
            names = [name.format(expert) for expert in range(parameter.experts.total)]
        elif parameter.experts:
            shape = (parameter.experts.total, *shape)
        for one in names:
            specs = {spec.name: spec for spec in parameter.tensors(one, shape)}
            self._tensors |= specs
            self._together |= dict.fromkeys(specs if len(specs) > 1 else (), tuple(specs))
            self.matrices.update(specs if parameter.is_matrix else ())
            self._optional.update(parameter.format.unread_tensors(one))
        if parameter.other_shape:
            for spec in parameter.tensors(name, parameter.other_shape):
                if spec.shape != (usual := self._tensors[spec.name]).shape:
                    self._tensors[spec.name] = usual._replace(other_shape=spec.shape)

    def allow(self, name: str) -> None:
        """The checkpoint may have `name`, though nothing reads it."""
        self._optional.add(name)

    def read_with(self, name: str) -> tuple[str, ...]:
        """`name` and the tensors that it cannot be loaded without, such as its scales."""
        return self._together.get(name, (name,))

    def check(self, folder: Path, stored: Mapping[str, StoredTensor]) -> None:
        self._check(f"the checkpoint in {folder}", stored, self._tensors)
        for name in sorted(stored.keys() - self._tensors.keys()):
            if name.endswith(".bias") and stored[name].read(()).any():
                raise StartupError(f"{name} is not zero, but config.json gives that layer no bias")

    def check_some(self, stored: Mapping[str, StoredTensor]) -> None:
        self._check("the update", stored, [name for name in stored if name in self._tensors])

    def _check(
        self, source: str, stored: Mapping[str, StoredTensor], needed: Collection[str]
    ) -> None:
        for name, tensor in stored.items():
            dtype = tensor.source.get_dtype()
            if (spec := self._tensors.get(name)) and dtype not in spec.dtypes:
                raise StartupError(f"{name} is stored as {dtype}, but {spec.dtype_rule}")
        missing = [name for name in needed if name not in stored]
        unread = [
            name
            for name in stored
            if not (name in self._tensors or name in self._optional)
            if not name.endswith(HARMLESS_SUFFIXES)
        ]
        problems = [f"lacks {_some_of(missing)}"] if missing else []
        problems += [f"has tensors that nothing reads: {_some_of(unread)}"] if unread else []
        if problems:
            raise StartupError(f"{source} {', and '.join(problems)}")
        for name in needed:
            spec = self._tensors[name]
            if (found := stored[name].shape) not in (spec.shape, spec.other_shape):
                raise StartupError(
                    f"{name} has shape {found}, but config.json implies {spec.shape}"
                )


def _some_of(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, sorted(names)[:3])) + more
