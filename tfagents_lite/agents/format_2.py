"""What format 3 added. Each new weight is made so that 0 gives an agent its earlier behaviour."""

import re
from typing import Any

import numpy as np

from tfagents_lite.agents.naming import Names

_ADDED = re.compile(
    r".*\.(heavy_tailed|squashes|value_offset|support\.log_stretch)"
    r"|streams\.extrinsic\.(constant|ending_share|awaits_review|bounds\..*)"
)


def missing_weights(names: Names) -> dict[str, Any]:
    """By name, the values of the weights that no earlier file has."""
    return {name: np.zeros(x.shape) for name, x in names.variables.items() if _ADDED.fullmatch(name)}
