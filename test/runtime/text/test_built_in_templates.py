"""The templates for models that ship none.

SGLang 1.0.1's copy of DeepSeek's encoder wrote the expected prompts. That copy lacks the blank
lines of the section on tools, which other public copies have, so they were put back first.
"""

import json
from pathlib import Path

import msgspec
import pytest
from tiny_models import save_tiny_model
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from runtime.chat.messages import Message, template_messages
from runtime.flags.config import read_config
from runtime.flags.parser import flags_from_keywords
from runtime.text.template import ChatTemplate, TemplateOptions
from runtime.text.tokenizer import load_tokenizer

CASES = json.loads(Path(__file__).with_name("deepseek_v32_prompts.json").read_text("utf-8"))


def empty_tokenizer(**settings):
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **settings)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = save_tiny_model("deepseek_v32", tmp_path_factory.mktemp("model")).path
    empty_tokenizer().save_pretrained(folder)
    flags = flags_from_keywords({"model_path": folder, "reasoning_parser": "auto"})
    return load_tokenizer(flags, read_config(flags)).template


def render(template, messages, tools=None, thinking=False, **options):
    turns = template_messages(msgspec.convert(messages, list[Message]), template.source(tools, "m"))
    options = options or {"add_generation_prompt": True}
    return template.render(turns, "messages", {"enable_thinking": thinking}, tools=tools, **options)


@pytest.mark.parametrize("name", CASES)
def test_deepseek_v32s_prompt_is_that_of_its_encoder(template, name):
    assert render(template, **CASES[name]["request"]) == CASES[name]["prompt"]


def test_results_are_put_in_the_order_of_their_calls(template):
    request = CASES["calls, thinking"]["request"]
    *others, first, second = request["messages"]
    swapped = request | {"messages": [*others, second, first]}
    assert render(template, **swapped) == CASES["calls, thinking"]["prompt"]


def test_a_reply_can_be_continued(template):
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "One,"}]
    assert render(template, messages, continue_final_message=True).endswith("</think>One,")


def test_its_parsers_are_found(template):
    assert template.resolved_flags == {
        "tool_call_parser": "deepseekv32",
        "reasoning_parser": "qwen3",
    }


def test_a_checkpoints_own_template_comes_first():
    tokenizer = empty_tokenizer(chat_template="{{ messages[0].content }}!")
    own = ChatTemplate(tokenizer, TemplateOptions(built_in="deepseek_v32"))
    assert render(own, [{"role": "user", "content": "Hi"}]) == "Hi!"
