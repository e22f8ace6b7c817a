"""Runs lm-eval and guidellm against a float32 server. docs/from-sglang.md has the commands."""

import json
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager

QUESTIONS = [
    ("The capital of France is", ["Paris", "a large dog", "Rome"]),
    ("The capital of France is Paris, and the capital of Italy is", ["Rome", "Madrid", "日本"]),
    ("Water freezes at a temperature of", ["0 degrees Celsius", "one hundred", "noon"]),
    ("One, two, three, four, " * 30 + "one, two,", ["three, four", "seven", "four"]),
]
OUTPUT_TOKENS = 32


def log_likelihoods(folder, back_end, **arguments):
    results = lm_eval.simple_evaluate(
        back_end,
        arguments,
        tasks=["local"],
        task_manager=TaskManager(include_path=str(folder), include_defaults=False),
        device="cpu",
        batch_size=4,
    )
    return [pair for sample in results["samples"]["local"] for pair in sample["filtered_resps"]]


def check_lm_eval(url, name, folder):
    rows = ({"text": text, "choices": choices} for text, choices in QUESTIONS)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "local.yaml").write_text(json.dumps(task))
    expected = log_likelihoods(folder, "hf", pretrained=name, dtype="float32")
    for cache in ("cold", "warm"):
        served = log_likelihoods(
            folder, "local-completions", model=name, base_url=f"{url}/v1/completions"
        )
        worst = max(abs(ours[0] - theirs[0]) for ours, theirs in zip(served, expected, strict=True))
        print(f"lm-eval, {cache}: {len(served)} log-likelihoods differ by at most {worst:.1e}")
        assert worst <= 1e-3
        assert [greedy for _, greedy in served] == [greedy for _, greedy in expected]


def check_guidellm(url, name, folder):
    report = folder / "guidellm.json"
    options = {
        "backend": f"kind=openai_http,target={url}",
        "profile": "kind=concurrent,streams=4",
        "constraint": "kind=max_requests,count=12",
        "data": f"kind=synthetic_text,prompt_tokens=64,output_tokens={OUTPUT_TOKENS}",
        "output": f"kind=json,path={report}",
    }
    command = [Path(sys.executable).with_name("guidellm"), "run", "--disable-console"]
    subprocess.run([*command, *(f"--{key}={value}" for key, value in options.items())], check=True)
    requests = json.loads(report.read_text())["benchmarks"][0]["requests"]
    lengths = [request["output_tokens"] for request in requests["successful"]]
    print(f"guidellm: output lengths {lengths}, {len(requests['errored'])} errors")
    assert lengths == [OUTPUT_TOKENS] * 12 and not requests["errored"]


if __name__ == "__main__":
    with urllib.request.urlopen(f"{sys.argv[1]}/v1/models") as models:
        served_name = json.load(models)["data"][0]["id"]
    with tempfile.TemporaryDirectory() as temporary:
        for check in (check_lm_eval, check_guidellm):
            check(sys.argv[1], served_name, Path(temporary))
