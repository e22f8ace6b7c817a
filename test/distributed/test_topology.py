import pytest

from distributed.errors import StartupError
from distributed.topology import Shard, Topology, can_split_heads, split_heads


@pytest.mark.parametrize(("query_heads", "kv_heads"), [(9, 3), (32, 8), (16, 16), (14, 2)])
def test_each_query_head_is_on_one_rank_beside_its_kv_head(query_heads, kv_heads):
    for parts in range(1, 33):
        if not can_split_heads(query_heads, kv_heads, parts):
            assert parts > kv_heads
            continue
        shares = [split_heads(query_heads, kv_heads, Shard(part, parts)) for part in range(parts)]
        assert [head for queries, _ in shares for head in queries] == list(range(query_heads))
        for queries, kvs in shares:
            assert {head // (query_heads // kv_heads) for head in queries} == set(kvs) != set()


def test_a_group_count_that_does_not_divide_the_ranks_is_refused_with_ones_that_do():
    with pytest.raises(StartupError, match="use --dp-size 2 or 4, or --tp-size 9"):
        Topology(tp_size=8, dp_size=3)
