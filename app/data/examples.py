"""What the model learns from."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]


class Sequence(NamedTuple):
    """`labels[i]` is what the model should predict from `input_ids[:i]`, or UNLABELLED."""

    input_ids: Ids
    labels: Ids


# Usually one sequence. A template that rewrites earlier turns needs one per turn, and a preference pair two.
Example = list[Sequence]


class Question(NamedTuple):
    """What the model is given, and the answer as the user wrote it."""

    prompt: Ids
    answer: str
