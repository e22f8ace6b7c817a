"""What convolution state asks of serving. test_families.py has the paths that all models share."""

import json

import pytest
import torch
import transformers
from oracle import (
    TIGHT,
    assert_matches,
    generate,
    greedy,
    is_clean,
    random_prompts,
    reference_logprobs,
)
from safetensors import safe_open

from runtime import Engine, RequestError

DEVICES = [("cpu", "static"), pytest.param("cuda", "cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize(("device", "graphs"), DEVICES)
@pytest.mark.parametrize("chunk", [1, 2, 7])
def test_state_is_carried_through_short_chunks_reused_slots_and_snapshots(
    tiny, device, graphs, chunk
):
    flags = TIGHT | {"device": device, "dtype": "float32", "graph_backend": graphs}
    flags |= {"chunked_prefill_size": chunk, "max_running_requests": 2}
    prompts = random_prompts(23, 2, 15, 1, 9)  # Past the window, and more than there are slots.
    with Engine(tiny("inkling").path, **flags) as engine:
        assert_matches(tiny("inkling").model, prompts, generate(engine, prompts, 10))
        again = [prompts[-1] + prompts[0]]
        hit = generate(engine, again, 4)
        plans = engine.server_info()["capture_plans"]
    assert hit[0]["meta_info"]["cached_tokens"] == 8
    assert_matches(tiny("inkling").model, again, hit)
    assert [plan["runner"] for plan in plans if plan["replays"]] == ["decode", "prefill"]


@pytest.mark.parametrize(("device", "graphs"), DEVICES)
def test_it_is_the_target_of_speculation(tiny, device, graphs):
    flags = TIGHT | {"device": device, "dtype": "float32", "graph_backend": graphs}
    flags |= {"speculative_algorithm": "STANDALONE", "speculative_num_steps": 3}
    prompts, model = random_prompts(23, 2, 15, 30, 9), tiny("inkling").model
    with Engine(
        tiny("inkling").path, speculative_draft_model_path=tiny("llama").path, **flags
    ) as engine:
        assert_matches(model, prompts, generate(engine, prompts, 20))
        # At this temperature the shared noise decides, so an unrelated draft is often accepted.
        params = greedy(30) | {"temperature": 4, "sampling_seed": 0}
        scoring = {"return_logprob": True}
        results = engine.generate(input_ids=prompts, sampling_params=params, **scoring)
        assert is_clean(engine.server_info())
    for prompt, result in zip(prompts, results, strict=True):
        output, meta = result["output_ids"], result["meta_info"]
        assert 1.3 < meta["spec_accept_length"] < 4
        expected = reference_logprobs(model, prompt, output)[range(len(output)), output]
        actual = torch.tensor([entry[0] for entry in meta["output_token_logprobs"]])
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_the_text_side_of_a_multimodal_release_is_served(tiny, tmp_path):
    text_model = tiny("inkling").model
    vision = {"patch_size": 4, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.InklingConfig(
        text_config=text_model.config.to_dict(), vision_config=vision
    )
    whole = transformers.InklingForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text_model.model.state_dict())
    whole.lm_head.load_state_dict(text_model.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert "model.llm.layers.1.mlp.experts.w13_weight" in file.keys()  # noqa: SIM118
    # Releases also name the widths differently.
    saved = json.loads((tmp_path / "config.json").read_text())
    text = saved["text_config"]
    text["dense_intermediate_size"] = text["intermediate_size"]
    text["intermediate_size"] = text.pop("moe_intermediate_size")
    (tmp_path / "config.json").write_text(json.dumps(saved))

    prompts = random_prompts(19, 3)
    with Engine(tmp_path, device="cpu", tp_size=2, **TIGHT) as engine:
        assert_matches(text_model, prompts, generate(engine, prompts, 6))
        for field in ("image_data", "audio_data"):
            with pytest.raises(RequestError, match=f"{field}: this field is not supported"):
                engine.generate(input_ids=[1], **{field: "file"})
