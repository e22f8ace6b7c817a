"""The templates for models that ship none.

SGLang's copies of DeepSeek's encoders wrote the expected prompts: that of 0.5.17 for V4, and that
of 1.0.1 for V3.2. The latter lacks the blank lines of the section on tools, which other public
copies have, so they were put back first.
"""

import json
from functools import cache
from pathlib import Path

import msgspec
import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from runtime.chat.messages import Message, template_messages
from runtime.flags.config import read_config
from runtime.flags.parser import flags_from_keywords
from runtime.text.template import ChatTemplate, TemplateOptions
from runtime.text.tokenizer import load_tokenizer

CONFIGS = Path(__file__).parents[2] / "support/model_configs"
BAR = "\N{FULLWIDTH VERTICAL LINE}"
ASSISTANT, END = f"<{BAR}Assistant{BAR}>", f"<{BAR}end▁of▁sentence{BAR}>"
RELEASES = {"v32": "V3.2", "v4": "V4-Flash"}
CASES = {
    model: json.loads(Path(__file__).with_name(f"deepseek_{model}_prompts.json").read_text("utf-8"))
    for model in RELEASES
}


def empty_tokenizer(**settings):
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **settings)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    @cache
    def load(model, **changes):
        folder = tmp_path_factory.mktemp("model")
        config = json.loads((CONFIGS / f"deepseek-ai--DeepSeek-{RELEASES[model]}.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        empty_tokenizer().save_pretrained(folder)
        flags = flags_from_keywords({"model_path": folder, "reasoning_parser": "auto"})
        return load_tokenizer(flags, read_config(flags)).template

    return load


def render(template, messages, tools=None, thinking=False, effort=None, **options):
    turns = template_messages(msgspec.convert(messages, list[Message]), template.source(tools, "m"))
    variables = {"enable_thinking": thinking, "reasoning_effort": effort}
    options = options or {"add_generation_prompt": True}
    return template.render(turns, "messages", variables, tools=tools, **options)


@pytest.mark.parametrize(("model", "name"), [(one, name) for one in CASES for name in CASES[one]])
def test_the_prompt_is_that_of_the_models_encoder(template, model, name):
    assert render(template(model), **CASES[model][name]["request"]) == CASES[model][name]["prompt"]


@pytest.mark.parametrize("model", CASES)
def test_results_are_put_in_the_order_of_their_calls(template, model):
    case = CASES[model]["calls, thinking"]
    *others, first, second = case["request"]["messages"]
    swapped = case["request"] | {"messages": [*others, second, first]}
    assert render(template(model), **swapped) == case["prompt"]


@pytest.mark.parametrize("model", CASES)
@pytest.mark.parametrize("name", ["turns, thinking", "calls, thinking"])
def test_late_system_messages_come_before_the_reply_opens(template, model, name):
    request, prompt = CASES[model][name]["request"], CASES[model][name]["prompt"]
    notes = [{"role": "system", "content": text} for text in ("Be kind.", "Be quick.")]
    late = render(template(model), **request | {"messages": request["messages"] + notes})
    before, found, after = late.partition("\n\nBe kind.\n\nBe quick.")
    assert found and before + after == prompt
    assert after in (f"{ASSISTANT}<think>", "\n\n<think>")


@pytest.mark.parametrize("model", CASES)
def test_a_new_reply_opens_after_the_assistants_own_message(template, model):
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "One."}]
    assert render(template(model), messages).endswith(f"One.{END}{ASSISTANT}</think>")


@pytest.mark.parametrize("model", CASES)
def test_a_reply_can_be_continued(template, model):
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "One,"}]
    assert render(template(model), messages, continue_final_message=True).endswith("</think>One,")


@pytest.mark.parametrize("model", CASES)
def test_its_parsers_are_found(template, model):
    parsers = {"tool_call_parser": f"deepseek{model}", "reasoning_parser": "qwen3"}
    assert template(model).resolved_flags == parsers


def test_the_later_v4_releases_have_a_further_level_of_effort(template):
    case, later = CASES["v4"]["adjacent turns, most effort"], template("v4", dspark_block_size=5)
    assert render(later, **case["request"] | {"effort": "high"}) == case["prompt"]
    assert ">Reasoning Effort: Beyond maximum" in render(later, **case["request"])
    assert "Effort" not in render(template("v4"), **case["request"] | {"effort": "high"})


def test_a_checkpoints_own_template_comes_first():
    tokenizer = empty_tokenizer(chat_template="{{ messages[0].content }}!")
    own = ChatTemplate(tokenizer, TemplateOptions(built_in=("dsml", "deepseek_v32")))
    assert render(own, [{"role": "user", "content": "Hi"}]) == "Hi!"
