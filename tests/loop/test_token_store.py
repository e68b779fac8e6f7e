from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rematlab.loop import token_store

ids = st.sampled_from([0, 97, 254, 256])


@given(st.lists(st.lists(ids, max_size=9), max_size=6), st.integers(0, 30), st.integers(0, 12))
def test_tokens_in_blocks_read_as_one_list(parts, start, count):
    whole = [token for part in parts for token in part]
    with mock.patch.object(token_store, "BLOCK", 4):
        for store in (token_store.Tokens(np.uint16), token_store.ByteTokens()):
            for part in parts:
                store.extend(np.array(part, int))
            assert store.between(start, start + count).tolist() == whole[start : start + count]
            assert [token for block in store.blocks() for token in block] == whole
