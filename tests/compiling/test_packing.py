import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from tfagents_lite.compiling.packing import Packing
from tfagents_lite.core.context import MOST_LOGS, Context

DTYPES = st.sampled_from([np.bool_, np.uint8, np.int32, np.int64, np.float32, np.float64])
LEAVES = st.lists(arrays(DTYPES, array_shapes(min_dims=0, max_dims=2, max_side=3).map(lambda x: (2, *x))), min_size=1)


@given(LEAVES)
def test_leaves_come_back_exactly_from_numpy_and_from_tensors(leaves):
    packing = Packing([tf.TensorSpec(x.shape[1:], x.dtype) for x in leaves], {"bool": "float32"}, largest_shared=4)
    from_numpy = dict(zip(packing.table_specs(2), map(tf.constant, packing.pack_arrays(leaves)), strict=True))
    assert tf.nest.map_structure(tf.TensorSpec.from_tensor, from_numpy) == packing.table_specs(2)
    for tables in (from_numpy, packing.pack([tf.constant(x) for x in leaves])):
        stacked = {name: tf.stack([table] * 3) for name, table in tables.items()}
        for leaf, back in zip(leaves, packing.unpack(stacked), strict=True):
            np.testing.assert_array_equal(back.numpy()[1], leaf, strict=True)


def test_logs_share_a_table_but_not_their_nans():
    context = Context(0)
    for value in (1, 3):
        context.log(good=value, bad=np.nan)
    assert context.drain_logs()["good"].tolist() == [4, 2]
    assert context.drain_logs()["bad"].tolist() == [0, 0]
    with pytest.raises(ValueError, match=f"{MOST_LOGS} names"):
        context.log(**{f"name{index}": 0 for index in range(MOST_LOGS)})
