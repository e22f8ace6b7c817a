import statistics
from itertools import pairwise

import pytest

from benchmark.prompts import Prompt, poisson_arrivals, prompts_for, read_jsonl, warm_up_prompts
from benchmark.settings import BenchmarkError, Load, Settings


def test_poisson_gaps_are_exponential_and_seeded():
    arrivals = poisson_arrivals(rate=50, count=20_000, seed=1)
    gaps = [later - earlier for earlier, later in pairwise(arrivals)]
    assert statistics.mean(gaps) == pytest.approx(1 / 50, rel=0.03)
    assert statistics.stdev(gaps) == pytest.approx(1 / 50, rel=0.03)
    assert arrivals[:9] == poisson_arrivals(50, 9, seed=1) != poisson_arrivals(50, 9, seed=2)


def test_prefixes_are_shared_inside_a_load_and_never_between_loads():
    settings = Settings("shared-prefix", 12, prompt_tokens=20, prefix_tokens=8, prefixes=3)
    one, other = (prompts_for(settings, Load(concurrency=n)) for n in (2, 4))
    assert one == prompts_for(settings, Load(concurrency=2))
    assert {len(each.prompt) for each in one} == {20}
    assert len({tuple(each.prompt) for each in one}) == 12
    assert len({tuple(each.prompt[:8]) for each in one}) == 3
    assert len({tuple(each.prompt[:8]) for each in one + other + warm_up_prompts(settings)}) == 9


def test_jsonl_is_read_as_people_save_it(tmp_path):
    path = tmp_path / "prompts.jsonl"
    text = '\ufeff{"prompt": "é\u2028x", "id": 1}\r\n \r\n{"prompt": [1, 2], "max_tokens": 3}'
    path.write_bytes(text.encode())
    assert read_jsonl(path, chat=False) == [Prompt("é\u2028x"), Prompt([1, 2], max_tokens=3)]
    with pytest.raises(BenchmarkError, match="has only 2"):
        prompts_for(Settings(str(path), requests=3), Load(concurrency=1))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": "b"', "line 3: Input data was truncated"),
        (b'{"text": "a"}', 'line 1: expected either "prompt" or "messages"'),
        (b'{"prompt": "a", "max_tokens": 0}', "line 1: .*max_tokens"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "line 1: .*needs --chat"),
        ('{"prompt": "a"}'.encode("utf-16"), "must be saved as UTF-8"),
        (b"\n", "holds no prompts"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(tmp_path, content, message):
    (path := tmp_path / "prompts.jsonl").write_bytes(content)
    with pytest.raises(BenchmarkError, match=message):
        read_jsonl(path, chat=False)
