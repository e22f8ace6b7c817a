"""`Engine`'s methods for a trainer. Each takes the fields of the route that has its name."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

from runtime.api import training
from runtime.api.python_calls import as_body
from runtime.api.training import Reply
from runtime.frontend.front_end import FrontEnd
from runtime.frontend.loop_thread import LoopThread


class TrainingMethods:
    """Each returns the route's reply, or raises `RequestError`. Arguments are in SGLang's order."""

    _loop: LoopThread
    _front_end: FrontEnd

    def pause_generation(self, mode: str = "abort") -> Reply:
        return self._call(training.pause_generation, mode=mode)

    def continue_generation(self) -> Reply:
        return self._call(training.continue_generation)

    def begin_weight_update(self, selector: str = "all") -> Reply:
        return self._call(training.begin_weight_update, selector=selector)

    def end_weight_update(self) -> Reply:
        return self._call(training.end_weight_update)

    def update_weight_version(self, new_version: str, abort_all_requests: bool = True) -> Reply:
        fields = {"new_version": new_version, "abort_all_requests": abort_all_requests}
        return self._call(training.update_weight_version, **fields)

    def release_memory_occupation(self, tags: Sequence[str] | None = None) -> Reply:
        return self._call(training.release_memory_occupation, tags=tags)

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> Reply:
        return self._call(training.resume_memory_occupation, tags=tags)

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = training.DEFAULT_GROUP,
        backend: str = "nccl",
    ) -> Reply:
        """It returns once the trainer has joined too, so a trainer calls it from another thread."""
        return self._call(
            training.init_weights_update_group,
            master_address=master_address,
            master_port=master_port,
            rank_offset=rank_offset,
            world_size=world_size,
            group_name=group_name,
            backend=backend,
        )

    def destroy_weights_update_group(self, group_name: str = training.DEFAULT_GROUP) -> Reply:
        return self._call(training.destroy_weights_update_group, group_name=group_name)

    def update_weights_from_disk(
        self, model_path: str | PathLike[str], load_format: str | None = None, **fields: Any
    ) -> Reply:
        fields |= {"model_path": model_path, "load_format": load_format}
        return self._call(training.update_weights_from_disk, **fields)

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[Any],
        shapes: Sequence[Sequence[int]],
        group_name: str = training.DEFAULT_GROUP,
        **fields: Any,
    ) -> Reply:
        """`dtypes` may be torch's own, and `shapes` may be `torch.Size`s."""
        fields |= {"names": [*names], "dtypes": [*map(str, dtypes)], "group_name": group_name}
        fields["shapes"] = [[*shape] for shape in shapes]
        return self._call(training.update_weights_from_distributed, **fields)

    def update_weights_from_tensor(
        self,
        named_tensors: Mapping[str, Any] | Iterable[tuple[str, Any]],
        load_format: str | None = None,
        **fields: Any,
    ) -> Reply:
        """It takes torch's tensors, on any device."""
        from safetensors.torch import save  # It imports torch, which only this caller needs.

        # safetensors refuses tensors that share memory, as a tied head does.
        named = dict(named_tensors).items()
        file = save({name: one.detach().to("cpu", copy=True).contiguous() for name, one in named})
        body = as_body(fields | {"load_format": load_format}) | {"serialized_named_tensors": file}
        return self._loop.run(training.update_weights_from_tensor(self._front_end, body))

    def _call(self, call: training.Call, /, **fields: Any) -> Reply:
        return self._loop.run(call(self._front_end, as_body(fields)))
