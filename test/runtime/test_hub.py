"""Models that are named on the hub, served by a stand-in on loopback."""

import json
import os
import shutil

import pytest
from huggingface_hub import constants
from mock_hub import NAME, MockHub
from server_process import Server, free_port
from tiktoken_tokenizer import write_tokenizer

from model_executor.weights.checkpoint import fetch_weights
from runtime import StartupError
from runtime.flags.config import read_config
from runtime.flags.parser import flags_from_keywords
from runtime.text.loading import fetch_tokenizer
from runtime.text.tokenizer import Tokenizer, load_tokenizer


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        yield hub


@pytest.fixture
def repository(talker, tmp_path):
    return shutil.copytree(talker.path, tmp_path / "repository")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_push_during_start_up_reaches_no_node(hub, repository, tmp_path):
    first = hub.push(repository, "main")
    for name in ("tokenizer.json", "model.safetensors"):
        (repository / name).write_text("half-finished work")
    second = hub.push(repository, "next")
    hub.after_download = lambda _: hub.refs.update(main=second)

    def node(rank):
        cache = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / f"node-{rank}")}
        environment = os.environ | cache | {"LOCKSTEP_SECRET": "a secret for this test"}
        return Server(NAME, *flags, "--node-rank", rank, env=environment)

    flags = ["--nnodes", 2, "--dp-size", 2, "--dist-init-addr", f"127.0.0.1:{free_port()}"]
    with node(0) as head, node(1):
        assert head.ready().call("/server_info")["revision"] == first
    assert {commit for commit, _ in hub.downloads} == {first}
    assert hub.downloads.count((first, "model.safetensors")) == 2


def test_a_revision_chooses_the_config_the_tokenizer_and_the_draft(hub, repository):
    tagged = hub.push(repository, "v1")
    edit_json(repository / "config.json", max_position_embeddings=2048)
    (repository / "chat_template.jinja").write_text("new {{ messages[0].content }}")
    latest = hub.push(repository, "main")
    draft = {"speculative_algorithm": "standalone", "speculative_draft_model_path": NAME}
    flags = flags_from_keywords({"model_path": NAME, "revision": "v1", **draft})
    config = read_config(flags)
    assert [model.spec.max_context for model in config.models] == [1024, 2048]
    assert (flags.revision, flags.speculative_draft_model_revision) == (tagged, latest)
    assert load_tokenizer(flags, config).template.frame("messages")[0] == "user: "


def test_a_revision_that_cannot_be_honoured_is_refused_by_name(hub, repository):
    hub.push(repository, "main")
    with pytest.raises(StartupError, match="did not supply its revision 'v9'"):
        read_config(flags_from_keywords({"model_path": NAME, "revision": "v9"}))
    with pytest.raises(StartupError, match=r"--revision needs .* not a folder"):
        read_config(flags_from_keywords({"model_path": repository, "revision": "main"}))


def test_a_template_for_tools_comes_from_the_hub_as_from_a_folder(hub, repository):
    (repository / "additional_chat_templates").mkdir()
    (repository / "additional_chat_templates/tool_use.jinja").write_text("{{ tools[0].name }}!")
    hub.push(repository, "main")
    template = Tokenizer(fetch_tokenizer(NAME), False, 1024).template
    question = [{"role": "user", "content": "Hi"}]
    assert template.render(question, "messages", {}, tools=[{"name": "look"}]) == "look!"


def test_an_offline_cache_may_lack_the_files_that_are_never_read(hub, repository, monkeypatch):
    unread = ("merges.txt", "vocab.json", "tokenizer.model", "special_tokens_map.json")
    for name in unread:
        (repository / name).write_text("{}")
    edit_json(repository / "tokenizer_config.json", added_tokens_decoder={})
    hub.push(repository, "main")
    folder = fetch_tokenizer(NAME)
    assert not any((folder / name).exists() for name in unread)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.commits.clear()
    assert Tokenizer(fetch_tokenizer(NAME), False, 1024).added_ids["<eos>"] == 266


def test_without_a_tokenizer_json_the_vocabulary_files_are_fetched(hub, repository, talker):
    talker.tokenizer.backend_tokenizer.model.save(str(repository))
    (repository / "tokenizer.json").unlink()
    (repository / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    edit_json(repository / "config.json", model_type="gpt2")
    hub.push(repository, "main")
    ids = Tokenizer(fetch_tokenizer(NAME), False, 1024).encode_plain("thin")
    assert ids == talker.tokenizer.convert_tokens_to_ids(["th", "in"])


def test_a_tiktoken_tokenizer_is_fetched_and_serves_grammars(hub, repository, tmp_path):
    write_tokenizer(repository)
    hub.push(repository, "main")
    with pytest.raises(StartupError, match="pass --trust-remote-code"):
        Tokenizer(repository, False, 1024)

    places = {
        name: str(tmp_path / name) for name in ("HF_HOME", "HF_HUB_CACHE", "TIKTOKEN_CACHE_DIR")
    }
    environment = os.environ | places | {"HF_ENDPOINT": hub.url}
    schema = {"type": "object", "properties": {"day": {"const": "日"}}, "required": ["day"]}
    schema["additionalProperties"] = False
    chat = {"messages": [{"role": "user", "content": "thin"}], "enable_thinking": False}
    with Server(NAME, "--trust-remote-code", env=environment) as server:

        def reply(**fields):
            answer = server.ready().call("/v1/chat/completions", chat | fields | {"temperature": 0})
            return answer["choices"][0]["message"]

        wanted = {"type": "json_schema", "json_schema": {"name": "day", "schema": schema}}
        assert json.loads(reply(response_format=wanted)["content"]) == {"day": "日"}
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        (call,) = reply(tools=tools, tool_choice="required", parallel_tool_calls=False)[
            "tool_calls"
        ]
        assert json.loads(call["function"]["arguments"]) == {"day": "日"}
        assert server.call("/server_info")["tool_call_parser"] == "kimi_k2"


def test_a_second_copy_of_the_weights_is_not_fetched(hub, repository):
    shutil.copy(repository / "model.safetensors", repository / "part-1.safetensors")
    index = {"weight_map": {"lm_head.weight": "part-1.safetensors"}}
    (repository / "model.safetensors.index.json").write_text(json.dumps(index))
    hub.push(repository, "main")
    fetched = [path.name for path in fetch_weights(NAME).glob("*.safetensors")]
    assert fetched == ["part-1.safetensors"]
