"""check raises the errors that eager finds in the data."""

import torch
from torch import Tensor, fx

from nzpass.ops.selection import require

MOST = 2**63 - 1
NUMBER = "<number>"  # the first one in a message is replaced by the number that was found
# A call that fails such a check is not replayed, unless its graph speculates.
DEVICE_ASSERT = "On a GPU, eager finds this with an assert that ends the CUDA context."


@torch.library.custom_op("nzpass::check", mutates_args=())
def check(numbers: Tensor, place: int, least: int, most: int, message: str) -> Tensor:
    """`numbers`, a 1-d int64 tensor, if the one at `place` is from `least` to `most`.

    What uses the result runs after the check, so a failed one leaves nothing half-written.
    """
    _checked(numbers, place, least, most, message)
    number = int(numbers[place])
    if not least <= number <= most:
        raise RuntimeError(message.replace(NUMBER, str(number), 1))
    return numbers.clone()


@check.register_fake
def _checked(numbers: Tensor, place: int, least: int, most: int, message: str) -> Tensor:
    require(numbers.dtype == torch.int64 and numbers.dim() == 1, "check takes int64, in 1-d")
    require(max(place + 1, -place) <= numbers.shape[0], f"there is no number at {place}")
    return torch.empty_like(numbers)


fx.node.has_side_effect(torch.ops.nzpass.check.default)


@torch.library.custom_op("nzpass::_after", mutates_args=())
def after(numbers: Tensor, checked: Tensor) -> Tensor:
    """`numbers`, where the check on them is made on another tensor, such as a copy on the host."""
    return numbers.clone()


after.register_fake(lambda numbers, checked: torch.empty_like(numbers))
