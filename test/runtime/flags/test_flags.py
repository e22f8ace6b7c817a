import re

import pytest

from runtime import StartupError, __version__
from runtime.flags.config import read_config
from runtime.flags.foreign import describe_ignored
from runtime.flags.parser import flags_from_keywords, parse_flags

CONFIG = """\
served-model-name: 1.10
api_key: 0755
graph-backend: off
cuda-graph-bs: [1, 2]
tp: 4
disable-radix-cache: yes
trust-remote-code: false
enable-lora: false
json-model-override-args: {rope_scaling: {factor: 2.0}, rms_norm_eps: 1e-5}
stream-output: false
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_keeps_values_as_written_and_yields_to_the_command_line(tmp_path, encoding):
    (tmp_path / "c.yaml").write_text(CONFIG, encoding, newline="\r\n")
    flags = parse_flags(["--tp-size", "2", "--config", str(tmp_path / "c.yaml")])
    assert (flags.served_model_name, flags.api_key, flags.graph_backend) == ("1.10", "0755", "off")
    assert (flags.tp_size, flags.cuda_graph_bs) == (2, [1, 2])
    assert (flags.disable_radix_cache, flags.trust_remote_code) == (True, False)
    assert flags.json_model_override_args == {"rope_scaling": {"factor": 2.0}, "rms_norm_eps": 1e-5}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tp-size: 2\ntp_size: 4", "line 2 cannot set 'tp_size' again"),
        ("tp-sise: 2", "line 1 names no flag"),
        ("tp: 2\ntp-size: 4", "line 2 cannot set"),
        ("api-key: ", "blank"),
        ("admin-api-key: #Xy7k", "blank"),
        ("tp-size: two", "expected a positive integer"),
        ("- tp-size", "`flag: value` lines"),
        ("tp-size: [", "line 1"),
    ],
)
def test_a_bad_config_file_is_named_with_its_fault(tmp_path, text, cause):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(StartupError, match=f"--config .*c.yaml: .*{cause}"):
        parse_flags(["--config", str(tmp_path / "c.yaml")])


def test_a_flag_of_sglangs_is_refused_only_when_it_asks_for_something():
    idle = ["--pp-size", "1", "--schedule-policy=fcfs", "--enable-metrics", "--nccl-port", "1"]
    idle.append("--no-enable-tf32-matmul")
    assert vars(parse_flags(idle)) | {"ignored_flags": []} == vars(parse_flags([]))
    assert parse_flags([]) == flags_from_keywords({"enable_lora": False})
    for asking in (["--pp-size", "2"], ["--enable-lora"], ["--lora-paths", "a", "b"]):
        with pytest.raises(StartupError, match=f"{asking[0]} is not supported"):
            parse_flags(asking)


def test_flags_that_pick_kernels_are_named_in_one_line(tmp_path):
    (tmp_path / "c.yaml").write_text("moe-a2a-backend: deepep\nenable-symm-mem: true")
    words = "--attention-backend fa3 --moe-a2a-backend deepep --load-format fastsafetensors"
    flags = parse_flags([*words.split(), "--config", str(tmp_path / "c.yaml")])
    assert (flags.attention_backend, flags.load_format) == ("auto", "auto")
    assert describe_ignored(flags).endswith(
        ": --moe-a2a-backend, --enable-symm-mem, --attention-backend fa3, "
        "--load-format fastsafetensors"
    )
    assert describe_ignored(parse_flags(["--attention-backend", "triton"])) is None


def test_an_ignored_flag_does_not_swallow_a_flag_with_a_pasted_dash():
    for ignored in (["--enable-metrics"], ["--nccl-port", "1"]):
        with pytest.raises(StartupError, match="unrecognized arguments: \N{EN DASH}tp 8"):
            parse_flags([*ignored, "\N{EN DASH}tp", "8"])


@pytest.mark.parametrize("source", ["command line", "file", "keywords"])
def test_every_refusal_comes_in_one_message(tmp_path, source):
    bad = {"pp-size": 2, "tp": 0, "attention-backend": "fa9", "ssl-keyfile-password": "s3cret"}
    bad |= {"tool-call-parser": "nobodys", "tp-sise": 2}
    with pytest.raises(StartupError) as refusal:
        if source == "keywords":
            flags_from_keywords({name.replace("-", "_"): value for name, value in bad.items()})
        lines = [f"--{name}={value}" for name, value in bad.items()]
        if source == "file":
            (tmp_path / "c.yaml").write_text("\n".join(lines[1:]).replace("=", ": "))
            lines[1:] = ["--config", str(tmp_path / "c.yaml")]
        parse_flags(lines)
    message = str(refusal.value)
    assert [name for name in list(bad)[:-1] if f"--{name}" not in message] == []
    assert re.search("tp.sise|line 5 names no flag", message)
    assert "s3cret" not in message and "\n" not in message


def test_a_key_that_looks_like_a_flag_is_not_named():
    with pytest.raises(StartupError, match=r"^argument --api-key: expected one argument$"):
        parse_flags(["--api-key", "--s3cret"])


def test_abbreviations_and_suffixes_mean_what_they_do_in_sglang():
    short = "--mem-frac 0.8 --context-len 32Ki --max-total-tokens 1.1M --speculative-algo eagle"
    long = """--mem-fraction-static 0.8 --context-length 32768 --max-total-tokens 1100000
        --speculative-algorithm EAGLE"""
    assert parse_flags(short.split()) == parse_flags(long.split())


def test_sglangs_graph_and_cache_flags_reach_the_configuration(tiny):
    def config(**keywords):
        return read_config(flags_from_keywords({"model_path": tiny("llama").path} | keywords))

    usual = config().graphs
    assert config(cuda_graph_backend_prefill="breakable").graphs == usual
    assert config(cuda_graph_backend_prefill="disabled") == config(disable_prefill_cuda_graph=True)
    assert config(cuda_graph_backend_decode="disabled") == config(disable_decode_cuda_graph=True)
    assert set(config(cuda_graph_max_bs_prefill=40).graphs.prefill_buckets) == {16, 32, 40}
    assert config(kv_cache_dtype="bf16") == config(dtype="bfloat16")
    with pytest.raises(StartupError, match="contradicts --dtype float16"):
        config(kv_cache_dtype="bfloat16", dtype="half")


def test_the_version_is_printed_only_for_the_command_line(capsys):
    with pytest.raises(SystemExit):
        parse_flags(["--version"])
    assert capsys.readouterr().out == f"lockstep {__version__}\n"
    with pytest.raises(StartupError, match="unrecognized keyword: version"):
        flags_from_keywords({"version": True})


def test_an_override_of_a_key_that_the_model_lacks_is_refused(tiny):
    keywords = {"model_path": tiny("llama").path, "json_model_override_args": {"rope_scalling": {}}}
    with pytest.raises(StartupError, match="rope_scalling"):
        read_config(flags_from_keywords(keywords))


@pytest.mark.parametrize("argv", [["--api_key", "s3cret"], ["--api_key=s3cret"]])
def test_a_misspelt_flag_is_named_without_its_value(argv):
    with pytest.raises(StartupError, match=r"^unrecognized arguments: --api_key$"):
        parse_flags(argv)


@pytest.mark.parametrize(
    ("calls", "reasoning"),
    [
        ("qwen3_coder", "qwen3"),
        ("glm", "glm45"),
        ("glm47", "glm45"),
        ("minimax-m2", "minimax-append-think"),
        ("deepseekv32", "deepseek-v3"),
        ("deepseekv4", "deepseek-v4"),
        *((name, name) for name in ("gemma4", "gpt-oss", "inkling", "kimi_k2", "mistral")),
    ],
)
def test_sglangs_names_for_a_familys_parsers_are_accepted(calls, reasoning):
    words = ["--model-path", "m", "--tool-call-parser", calls, "--reasoning-parser", reasoning]
    flags = parse_flags(words)
    assert (flags.tool_call_parser, flags.reasoning_parser) == (calls, reasoning)
