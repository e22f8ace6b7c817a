import pytest

from distributed.topology import Shard, can_split_heads, split_heads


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
