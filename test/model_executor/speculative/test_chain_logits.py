"""A chain draft's logits, inside one rank. Verification would hide any mistake in them."""

import importlib
from copy import deepcopy

import pytest
import torch
from chain_drafts import Eagle3Draft, MtpDraft, QwenMtpDraft, SparseMtpDraft
from draft_rounds import decode_plainly, draw, prefilled, propose, verify
from fp8_models import RAGGED, quantize_checkpoint
from safetensors.torch import load_file, save_file
from tiny_models import VOCAB, save_tiny_model
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from runtime import StartupError

GPU = pytest.mark.gpu
CPU = {"device": "cpu", "graph_backend": "static"}
CUDA = {"device": "cuda", "graph_backend": "cuda", "dtype": "float32"}
PUBLISHED_VARIANTS = {
    "default layers": {},
    "named layers, the last among them": {"aux_layers": [7, 0, 3]},
    "speculators": {"speculators": True, "aux_layers": [0, 6, 2]},
    "fc_norm": {"fc_norm": True},
    "whole vocabulary": {"draft_vocab_size": VOCAB},
    "own embedding": {"hidden": 96},
}
VARIANTS = PUBLISHED_VARIANTS | {
    "norm_before_residual": {"speculators": True, "norm_before_residual": True},
    "norm_output, four layers": {"norm_output": True, "aux_layers": [1, 2, 4, 5]},
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Granite scales its embedding and its logits, which an EAGLE3 draft must not inherit."""
    return save_tiny_model("granite_moe", tmp_path_factory.mktemp("target"), num_hidden_layers=8)


@torch.no_grad()
def chain_logits(rows, head, states, sequence, proposals):
    """[steps, vocabulary]. `rows(states, ids)` runs the draft's layer causally, with no cache."""
    ids, logits = torch.tensor([sequence[1:]]), []
    for proposal in proposals:
        last = rows(states, ids)[:, -1:]
        logits.append(head(last)[0, 0])
        states, ids = torch.cat([states, last], 1), torch.cat([ids, proposal.view(1, 1)], 1)
    return torch.stack(logits)


def served_rounds(path, **flags):
    """For three requests and four rounds: the tokens so far, the proposals, and logits by step."""
    executor, sequences = prefilled(path, **flags)
    for round_index in range(4):
        # Only the latest logits are kept: the first step's after a verification, then the last's.
        seen = {0: executor.logits[:3].cpu().clone()} if round_index else {}
        proposals = propose(executor)
        if (last := proposals.shape[1] - 1) > 0:
            seen[last] = executor.logits[:3].cpu().clone()
        for index, sequence in enumerate(sequences):
            yield list(sequence), proposals[index], {step: one[index] for step, one in seen.items()}
        verify(executor, sequences)
        for _ in range(round_index):  # Plain steps must keep the draft's cache current too.
            decode_plainly(executor, sequences)


def assert_exact(expected_logits, path, **flags):
    for sequence, proposals, seen in served_rounds(path, **flags):
        expected = expected_logits(sequence, proposals)
        for step, logits in seen.items():
            torch.testing.assert_close(logits, expected[step], atol=1e-3, rtol=0)
        for step, proposal in enumerate(proposals):
            assert proposal == draw(expected[step], len(sequence) + step)


def plain_torch(draft):
    def expected_logits(sequence, proposals):
        states = draft.project(draft.read([sequence[:-1]]).states)
        return chain_logits(draft.causal_rows, draft.head, states, sequence, proposals)

    return expected_logits


def transformers_mtp(folder):
    target = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    target._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{len(target.model.layers)}\..*"]
    mtp = MtpModel.from_pretrained(target).eval()

    def rows(states, ids):
        embeddings, positions = mtp.embed_tokens(ids), torch.arange(ids.shape[1])[None]
        causal = torch.full((ids.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        rotations = mtp.rotary_emb(embeddings, positions)
        return mtp.layers[0](embeddings, states, rotations, causal, positions, None)

    def expected_logits(sequence, proposals):
        states = target.model(torch.tensor([sequence[:-1]])).last_hidden_state
        return chain_logits(rows, target.lm_head, states, sequence, proposals)

    return expected_logits


@pytest.mark.parametrize(
    ("steps", "flags"),
    [(3, CPU), (1, CPU), pytest.param(3, CUDA, marks=GPU)],
)
def test_mtp_logits_are_those_of_transformers_mtp_model(tiny, tmp_path, steps, flags):
    MtpDraft(tiny("deepseek_v3").model).save(tmp_path)
    flags = flags | {"speculative_algorithm": "EAGLE", "speculative_num_steps": steps}
    assert_exact(transformers_mtp(tmp_path), tmp_path, **flags)


@pytest.mark.parametrize("family", ["glm4_moe", "glm4_moe_lite"])
def test_glm_has_deepseeks_mtp_layer(tiny, tmp_path, family):
    draft = MtpDraft(tiny(family).model)
    flags = draft.save(tmp_path)
    # transformers cannot load the MTP layer of GLM-4.7-Flash.
    expected = transformers_mtp(tmp_path) if family == "glm4_moe" else plain_torch(draft)
    assert_exact(expected, flags.pop("model_path"), **flags, **CPU)


@pytest.mark.parametrize("flags", [CPU, pytest.param(CUDA, marks=GPU)])
@pytest.mark.parametrize("family", ["deepseek_v32", "glm5"])
def test_a_sparse_models_mtp_layer_has_its_own_indexer(tmp_path, family, flags):
    kinds = {"indexer_types": ["full", "shared", "shared", "full"]} if family == "glm5" else {}
    draft = SparseMtpDraft(save_tiny_model(family, tmp_path / "target", **kinds).model)
    flags = flags | draft.save(tmp_path)
    assert_exact(plain_torch(draft), flags.pop("model_path"), **flags)


@pytest.mark.parametrize("flags", [CPU, pytest.param(CUDA, marks=GPU)])
def test_qwens_mtp_logits_are_those_of_plain_torch(tmp_path, flags):
    kinds = ["linear_attention", "linear_attention", "full_attention"]
    draft = QwenMtpDraft(
        save_tiny_model("qwen3_next", tmp_path / "target", layer_types=kinds).model
    )
    flags = flags | draft.save(tmp_path)
    assert_exact(plain_torch(draft), flags.pop("model_path"), **flags)


@pytest.mark.parametrize("layer_is_quantised", [True, False])
def test_mtp_loads_from_an_fp8_checkpoint(tmp_path, layer_is_quantised):
    target = save_tiny_model("deepseek_v3", tmp_path / "target", **RAGGED["deepseek_v3"])
    MtpDraft(target.model).save(tmp_path / "plain")
    kept = ("eh_proj", {})
    if not layer_is_quantised:
        kept = (r"layers\.2\.", {"modules_to_not_convert": ["model.layers.2"]})
    path = quantize_checkpoint(tmp_path / "plain", tmp_path, *kept).path
    assert_exact(
        transformers_mtp(tmp_path / "restored"), path, speculative_algorithm="NEXTN", **CPU
    )


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *((name, CPU) for name in VARIANTS if name not in PUBLISHED_VARIANTS),
        pytest.param("default layers", CUDA, marks=GPU),
    ],
)
def test_eagle3_logits_are_those_of_plain_torch(target, tmp_path, name, flags):
    draft = Eagle3Draft(target.model, **VARIANTS[name])
    assert_exact(plain_torch(draft), target.path, **draft.save(tmp_path), **flags)


@pytest.mark.filterwarnings("ignore:flash_attn is not found")
@pytest.mark.parametrize("name", PUBLISHED_VARIANTS)
def test_eagle3_logits_are_those_of_specforge(target, tmp_path, name):
    pytest.importorskip("specforge", reason="needs specforge; the Makefile says how to install it")
    draft = Eagle3Draft(target.model, **VARIANTS[name])
    config = deepcopy(draft.config)
    config.update(draft.keys | {"max_position_embeddings": 64})
    published = importlib.import_module("specforge.modeling.draft").LlamaForCausalLMEagle3(config)
    published.eval().load_state_dict(draft.state_dict())

    def rows(states, ids):
        return published.backbone(
            draft.embed(ids), states, None, None, torch.arange(ids.shape[1])[None]
        )

    def head(states):
        return draft.by_token_id(published.compute_logits(states))

    def expected_logits(sequence, proposals):
        states = published.project_hidden_states(draft.read([sequence[:-1]]).states)
        return chain_logits(rows, head, states, sequence, proposals)

    with torch.compiler.set_stance("force_eager"):
        assert_exact(expected_logits, target.path, **draft.save(tmp_path), **CPU)


@pytest.mark.parametrize("kind", ["mtp", "eagle3"])
@pytest.mark.parametrize("flags", [CPU, pytest.param(CUDA, marks=GPU)])
def test_logits_in_bfloat16_are_close_to_the_exact_ones(tmp_path, kind, flags):
    """The models are dense, since rounding could send a token to other experts."""
    if kind == "mtp":
        target = save_tiny_model("wide_mla", tmp_path / "target", first_k_dense_replace=3)
        draft = MtpDraft(target.model)
    else:
        target = save_tiny_model("wide_dense", tmp_path / "target", num_hidden_layers=3)
        draft = Eagle3Draft(target.model, aux_layers=[0, 1, 2], layer={"head_dim": 128})
    flags = draft.save(tmp_path) | flags | {"dtype": "bfloat16"}
    for sequence, proposals, seen in served_rounds(flags.pop("model_path", target.path), **flags):
        expected = plain_torch(draft)(sequence, proposals).nan_to_num(neginf=0)
        for step, logits in seen.items():
            error = logits.nan_to_num(neginf=0) - expected[step]
            assert error.norm() < 0.06 * expected[step].norm()


def test_token_offsets_that_leave_the_vocabulary_are_refused(target, tmp_path):
    flags, weights = Eagle3Draft(target.model).save(tmp_path), tmp_path / "model.safetensors"
    tensors = load_file(weights)
    save_file(tensors | {"d2t": tensors["d2t"] + 50}, weights)
    with pytest.raises(StartupError, match="d2t leads outside the vocabulary"):
        prefilled(target.path, **flags, **CPU)
