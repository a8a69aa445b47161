"""The names that people give to the inputs that turn training on and off."""

from __future__ import annotations

import re

_SWITCH = re.compile(
    r"(?i)((keras_)?learning_phase|(is_?)?train(ing)?(_?(phase|mode|flag))?|phase(_train)?"
    r"|(dropout_?)?keep(_?(prob(ability)?|rate))?|dropout(_?(rate|prob(ability)?))?)(_\d+)?"
)


def is_training_switch(name: str) -> bool:
    return bool(_SWITCH.fullmatch(name.removesuffix(":0").rpartition("/")[2]))
