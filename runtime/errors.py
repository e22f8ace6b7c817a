"""The error raised when a request is refused or fails."""

from collections.abc import Iterator
from contextlib import contextmanager


class RequestError(Exception):
    """A request was refused or failed. `status` is its HTTP status, `param` the field at fault.

    `item` is the index of the call's prompt that was refused, where that is known.
    """

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, item: int | None = None
    ) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.problem = message
        self.param = param
        self.status = status
        self.item = item


@contextmanager
def batch_item(index: int) -> Iterator[None]:
    """Within it, a `RequestError` is blamed on the call's prompt at `index`."""
    try:
        yield
    except RequestError as error:
        error.item = index
        raise


def no_tokenizer(field: str) -> RequestError:
    return RequestError("needs a tokenizer, and --skip-tokenizer-init is set", field)
