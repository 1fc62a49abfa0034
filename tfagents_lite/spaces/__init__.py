"""Gymnasium spaces as nests of leaves, tensor specs and JSON."""

from tfagents_lite.spaces.differences import difference
from tfagents_lite.spaces.env_spaces import ACHIEVED, DESIRED, MASK_KEY, EnvSpaces
from tfagents_lite.spaces.images import SCREEN_SIDE, has_pixels, image_axes, is_screen
from tfagents_lite.spaces.json_form import from_json, to_json
from tfagents_lite.spaces.nesting import (
    ARRAY_SPACES,
    Leaf,
    bytes_of,
    check_usable,
    leaves,
    map_leaves,
    pack,
    row,
    rows,
    tensor_specs,
)
from tfagents_lite.spaces.values import (
    are_legal,
    bounds,
    categories,
    equal_runs,
    finite_bounds,
    mask_parts,
    mask_size,
    value_range,
)

__all__ = [
    "ACHIEVED",
    "ARRAY_SPACES",
    "DESIRED",
    "MASK_KEY",
    "SCREEN_SIDE",
    "EnvSpaces",
    "Leaf",
    "are_legal",
    "bounds",
    "bytes_of",
    "categories",
    "check_usable",
    "difference",
    "equal_runs",
    "finite_bounds",
    "from_json",
    "has_pixels",
    "image_axes",
    "is_screen",
    "leaves",
    "map_leaves",
    "mask_parts",
    "mask_size",
    "pack",
    "row",
    "rows",
    "tensor_specs",
    "to_json",
    "value_range",
]
