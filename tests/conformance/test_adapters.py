"""Adapters that PEFT makes, against its own merge_and_unload."""

import copy
import json

import gguf
import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from conftest import EVALUATION_TEXT, VOCABULARY, Logits, assert_close
from judges import denforge, measured
from make_tiny import GEMMA4MOE, GRANITEMOE, MAMBA2, MIXTRAL, NEMOTRON_MOE, QWEN2, QWEN3MOE, QWEN35

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TIED = {"tie_word_embeddings": True}
TABLES = ["embed_tokens", "lm_head"]
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "target_modules": ["q_proj"]}
PATTERNS = {
    "rank_pattern": {"v_proj": 2, r"1\.mlp\..*": 6},
    "alpha_pattern": {"^model.layers.0.mlp.up_proj": 3},
}
# The changes to the base, the adapter's options, and how many tokens are added.
KINDS = {
    "plain": ({}, {}, 0),
    "patterns": ({}, PATTERNS, 0),
    "rslora": ({}, PATTERNS | {"use_rslora": True}, 0),
    "dora": ({}, {"use_dora": True}, 0),
    "biases": (
        {"base": QWEN2},
        {"target_modules": ["q_proj", "v_proj"], "bias": "all", "lora_bias": True},
        0,
    ),
    "tables": ({}, {"target_modules": TABLES}, 0),
    "tables_dora": ({}, {"target_modules": TABLES, "use_dora": True}, 0),
    "tables_tied": (TIED, {"target_modules": TABLES}, 0),
    "tables_kept_tied": (TIED, {"target_modules": TABLES, "ensure_weight_tying": True}, 0),
    "saved": ({}, {"modules_to_save": ["lm_head", "input_layernorm"]}, 0),
    "saved_embedding_of_tied": (TIED, {"modules_to_save": ["embed_tokens"]}, 0),
    "saved_head_of_tied": (TIED, {"modules_to_save": ["lm_head"]}, 0),
    "saved_kept_tied": (TIED, {"modules_to_save": TABLES, "ensure_weight_tying": True}, 0),
    "added_tokens_saved": (TIED, {"modules_to_save": TABLES}, 5),
    "added_tokens_frozen": (TIED, {}, 5),
    "added_tokens_lora": ({}, {"target_modules": TABLES}, 5),
    "added_tokens_trained": (TIED, {"trainable_token_indices": [3, VOCABULARY + 1]}, 5),
    "tokens_of_each_table": ({}, {"trainable_token_indices": {"embed_tokens": [3, 9], "lm_head": [4]}}, 0),
    "experts": ({"base": QWEN3MOE}, EXPERTS | {"alpha_pattern": {"gate_up_proj": 4}}, 0),
    "experts_by_module": ({"base": MIXTRAL}, {"target_modules": ["w1", "w2", "w3", "gate"]}, 0),
    "experts_of_granite": ({"base": GRANITEMOE}, EXPERTS, 0),
    "experts_of_gemma4": ({"base": GEMMA4MOE}, EXPERTS | {"target_modules": r".*language_model.*q_proj"}, 0),
    "experts_of_nemotron": (
        {"base": NEMOTRON_MOE},
        {"target_parameters": ["experts.down_proj", "experts.up_proj"], "target_modules": []},
        0,
    ),
    "one_stack_of_nemotron": (
        {"base": NEMOTRON_MOE},
        {"target_parameters": ["experts.up_proj"], "target_modules": ["q_proj"]},
        0,
    ),
    "nemotron_by_module": ({"base": NEMOTRON_MOE}, {"target_modules": ["up_proj"]}, 0),
    "nora": ({}, {"init_lora_weights": "nora"}, 0),
    "qwen35": ({"base": QWEN35}, {}, 0),
    "mamba2": ({"base": MAMBA2}, {"target_modules": ["in_proj", "embeddings"]}, 0),
}


def load(checkpoint, added):
    model = AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    if added:
        model.resize_token_embeddings(model.config.vocab_size + added, mean_resizing=False)
    return model


def train(checkpoint, out, options, added=0, step=0.03, **saving):
    """Saves an adapter with random weights, and gives it loaded again and merged."""
    torch.manual_seed(1)
    config = LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | copy.deepcopy(options))
    model = get_peft_model(load(checkpoint, added), config)
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter += step * torch.randn_like(parameter)
    model.save_pretrained(out, **saving)
    trained = PeftModel.from_pretrained(load(checkpoint, added), out).eval()
    # merge_and_unload would add LoRA on one of two tied tables to both, and so is not the trained model.
    has_tied_lora = trained.config.tie_word_embeddings and options.get("target_modules") == TABLES
    return trained if has_tied_lora else trained.merge_and_unload()


@pytest.mark.parametrize("kind", KINDS)
def test_the_file_has_the_logits_of_merge_and_unload(tiny, tmp_path, kind):
    changes, options, added = KINDS[kind]
    checkpoint, adapter, ours = tiny(**changes), tmp_path / "adapter", tmp_path / "ours.gguf"
    logits = Logits(tmp_path, [*range(12), *range(VOCABULARY - 60, VOCABULARY + added)], 96)
    expected = logits.of_model(train(checkpoint, adapter, options, added, safe_serialization=kind != "dora"))
    report = denforge("convert", adapter, "-o", ours, "--type", "f32")
    # PEFT writes every key that it has, and each must be known.
    assert "adapter_config.json" not in str(report["warnings"])
    assert_close(expected, {"file": logits.denforge(ours), "adapter": logits.denforge(adapter)})
    assert abs(logits.of_model(load(checkpoint, added)) - expected).max() > 0.1


def test_other_methods_are_refused_by_name(tiny, tmp_path):
    checkpoint = tiny()
    for config, name in [
        (IA3Config(target_modules=["v_proj"], feedforward_modules=[]), "IA3"),
        (LoraConfig(init_lora_weights="pissa"), "pissa"),
        (LoraConfig(layer_replication=[(0, 2), (1, 3)]), "layer_replication"),
    ]:
        get_peft_model(load(checkpoint, 0), config).save_pretrained(tmp_path / name)
        with pytest.raises(RuntimeError, match=f"(?s)exited with 2.*adapter_config.json.*{name}"):
            denforge("convert", tmp_path / name, "-o", tmp_path / "ours.gguf")


def test_on_trained_weights_with_a_new_token_and_template(smol, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(smol)
    logits = Logits(tmp_path, [*tokenizer.encode(EVALUATION_TEXT.read_text())[:95], 49152], 96)
    adapter, ours = tmp_path / "adapter", tmp_path / "ours.gguf"
    expected = logits.of_model(train(smol, adapter, {"trainable_token_indices": [49152]}, 1, step=0.01))
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.chat_template = "{{ messages[0].content }}<|done|>"
    tokenizer.save_pretrained(adapter)
    denforge("convert", adapter, "-o", ours, "--type", "f32")
    assert_close(expected, {"denforge": logits.denforge(ours), "llama.cpp": logits.llama(ours)})
    keys = {name: field.contents() for name, field in gguf.GGUFReader(ours).fields.items()}
    assert keys["tokenizer.chat_template"] == tokenizer.chat_template
    assert keys["tokenizer.ggml.eos_token_id"] == 49152 and keys["general.license"] == "apache-2.0"
    assert str(smol) not in json.dumps({name: keys[name] for name in keys if "tokenizer" not in name})

    train(smol, tmp_path / "plain", {"r": 16}, step=0.01)
    flags = ["-o", ours, "--force", "--method", "fast", "--text", EVALUATION_TEXT, "--windows", 1]
    (_, alone), (report, merged) = (
        measured("quantize", source, *flags) for source in (smol, tmp_path / "plain")
    )
    print(f"peak memory {merged} with the adapter, and {alone} without")
    assert report["passed"] and merged < 1.2 * alone
