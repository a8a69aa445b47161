"""The sizes at which to try a model's dynamic axes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tf2onnx_ctpad.runtime.runnable import Runnable

# Networks that pool accept only multiples of a power of two, and audio models only long signals, often of whole hops.
# So the base grows until the source takes it. The last two are for models that take nothing larger.
_BASES = (32, 64, 128, 256, 480, 512, 1024, 2048, 4096, 16384, 48000, 65536, 262144, 16, 3)


@dataclass(frozen=True)
class Sizing:
    """Sizes for dynamic axes: the batch, then the first other dynamic axis, then all later ones."""

    batch: int
    first: int
    later: int
    multiple: int = 1  # The sizes of a picture, sound or volume are rounded to a multiple of this.
    piece: int = 0  # Which slice of a volume, or stretch of a sound, is fed.
    is_relative: bool = False  # Then `first` and `later` are factors on the sizes that the model was saved at.

    def times(self, batch: int, first: int, later: int) -> Sizing:
        return replace(self, batch=self.batch * batch, first=self.first * first, later=self.later * later)


def base_sizings(reference: Runnable) -> Iterator[Sizing]:
    """Yield the sizes to try, in order. The first axis is taken for a batch, and then for a length or a height."""
    saved = {size for item in reference.inputs for size in (item.saved_shape or ())[1:-1]}
    bases = [size for size in _BASES if size not in saved]  # An axis that was freed must be tried at another size.
    unbatched = [Sizing(size, size, size) for size in bases]
    if all(item.shape is not None and len(item.shape) <= 1 for item in reference.inputs):
        yield from unbatched
    yield Sizing(1, bases[0], bases[0])
    yield Sizing(1, bases[0], bases[0], min(bases[0], 32))
    if 256 % (multiple := reference.size_multiple()):
        size = math.ceil(bases[0] / multiple) * multiple
        yield Sizing(1, size, size, multiple)
    yield from (Sizing(1, size, size, min(size, 256)) for size in bases)
    if any(item.saved_shape for item in reference.inputs):
        yield from (Sizing(1, factor, factor, is_relative=True) for factor in (2, 1))
    yield from unbatched


def further_sizings(base: Sizing) -> list[Sizing]:
    """Return more sizes to try. The last two are for a source that refuses the first two, say for not being square."""
    odd = replace(base, batch=base.batch + 1 if base.batch > 1 else 1, first=base.first + 1, later=base.later + 3)
    return [base.times(2, 2, 1), odd, base.times(1, 2, 2), base.times(2, 1, 1)]
