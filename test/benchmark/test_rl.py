import json
import sys

from benchmark import features, rl


def test_the_rl_benchmark_gets_the_same_answer_after_a_release(tiny, monkeypatch, capsys):
    monkeypatch.setattr(features, "TOKEN_IDS", range(100))
    monkeypatch.setattr(features, "STEPS", 4)
    monkeypatch.setattr(rl, "ENGINE_FLAGS", rl.ENGINE_FLAGS | {"device": "cpu"})
    monkeypatch.setattr(sys, "argv", ["rl", "--model", str(tiny("long").path)])
    rl.main()
    report = json.loads(capsys.readouterr().out)
    assert report["same_answer"] and report["update_s"] > 0 and report["resume_s"] > 0
