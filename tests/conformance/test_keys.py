"""Our keys against those of llama.cpp's converter, one by one. Each difference has a reason."""

import json
import re
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest

from conftest import EVALUATION_TEXT, VOCABULARY, converted_by_llama_cpp
from families import FAMILIES
from judges import denforge
from make_dsv4 import DEEPSEEK4, make_dsv4
from make_dsv41 import DEEPSEEK41, make_dsv41
from make_tiny import (
    COHERE2MOE,
    DEEPSEEK3,
    DEEPSEEK32,
    GEMMA3,
    GEMMA3_WITH_TOWER,
    GEMMA4,
    GEMMA4_SMALL,
    GEMMA4MOE,
    GLM_DSA,
    GRANITE,
    GRANITE_HYBRID,
    GRANITE_SHARED,
    GRANITEMOE,
    LLAMA,
    MAMBA2,
    MISTRAL,
    MIXTRAL,
    NEMOTRON,
    NEMOTRON_MOE,
    QWEN2,
    QWEN3,
    QWEN3MOE,
    QWEN35,
    QWEN35MOE,
    make_gemma3_tokenizer,
    make_tiny,
)

CONFIGS = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "mixtral": MIXTRAL,
    "granite": GRANITE,
    "granitemoe": GRANITEMOE,
    "granite_shared": GRANITE_SHARED,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3moe": QWEN3MOE,
    "qwen35": QWEN35,
    "qwen35moe": QWEN35MOE,
    "gemma3": GEMMA3,
    "gemma3_with_tower": GEMMA3_WITH_TOWER,
    "gemma4": GEMMA4,
    "gemma4moe": GEMMA4MOE,
    "gemma4_small": GEMMA4_SMALL,
    "cohere2moe": COHERE2MOE,
    "mamba2": MAMBA2 | {"n_groups": 1},
    "deepseek4": DEEPSEEK4,
    "deepseek3": DEEPSEEK3,
    "deepseek32": DEEPSEEK32,
    "glm": GLM_DSA,
    "deepseek41": DEEPSEEK41,
    "granite_hybrid": GRANITE_HYBRID,
    "nemotron": NEMOTRON,
    "nemotron_moe": NEMOTRON_MOE,
} | FAMILIES
CARD = """---
license: other
license_name: own-terms
license_link: LICENSE
pipeline_tag: text-generation
tags: [chat, small]
language: [en, de]
base_model: [meta-llama/Llama-3.1-8B-Instruct, https://huggingface.co/mistralai/Mistral-7B-v0.3]
datasets: [org/some-text-v2, plain]
---
"""
GENERATION = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "suppress_tokens": [5, 9]}
# Where a key may differ (the models, the key, and whose file has it), and why.
REASONS = [
    (".*", r"denforge\..*", "ours", "they say how the file was made, and hold its checksums"),
    (".*", "general.name", "both", "we keep the repository's spelling, and the converter adds capitals"),
    (".*", "general.size_label", "theirs", "it is guessed from the folder's name or the weights, as a label"),
    (".*", r"tokenizer.ggml.(add_.os_token|clean_spaces)", "ours", "llama.cpp would guess by pre-tokenizer"),
    (".*", "tokenizer.ggml.suppress_tokens", "ours", "the converter writes it for few models"),
    (".*", r"[\w-]+.vocab_size", "ours", "it is the number of tokens, and lets a file with none be run"),
    (
        "qwen[23](vl)?(moe)?|gemma3.*|gpt_oss|muse",
        r"[\w-]+.rope.dimension_count",
        "ours",
        "it is llama.cpp's default, the head size",
    ),
    ("qwen2|granite.*", r"\w+.attention.(key|value)_length", "ours", "they are llama.cpp's defaults"),
    ("qwen3(vl)?moe", r"\w+.feed_forward_length", "both", "no layer is dense, so neither value is used"),
    ("qwen35moe|qwen4", r"\w+.feed_forward_length", "ours", "no layer is dense, so it is not used"),
    (
        "qwen(35.*|3next|4)",
        r"\w+.attention.recurrent_layers",
        "theirs",
        "full_attention_interval says the same",
    ),
    ("gemma3.*", "tokenizer.ggml.add_sep_token", "theirs", "it is false, which is llama.cpp's default"),
    (
        "gemma3.*",
        "tokenizer.ggml.(tokens|scores|token_type)",
        "both",
        "runs of spaces stay pieces here, and are added tokens there; test_gemma3.py compares the ids",
    ),
    ("gemma4.*", "tokenizer.ggml.scores", "theirs", "they are all equal, since merges decide"),
    ("gemma4.*", "tokenizer.ggml.mask_token_id", "theirs", "llama.cpp uses it for diffusion models only"),
    (
        "gemma4.*",
        "tokenizer.ggml.token_type",
        "both",
        "<unk> has the type for it here, and is a control there",
    ),
    ("cohere2moe", r"\w+.attention.layer_norm_epsilon", "theirs", "the RMS key beside it decides"),
    ("cohere2moe", r"\w+.rope.scaling.type", "theirs", "with no factor, llama.cpp scales nothing"),
    (
        "deepseek4",
        r"\w+.(block_count|swiglu_clamp_\w+)",
        "both",
        "the draft block is in our file, and not theirs",
    ),
    ("deepseek4", r"\w+.(nextn_predict_layers|denforge.draft_\w+)", "ours", "they describe the draft block"),
    ("nemotron_moe", r"\w+.attention.layer_norm_rms_epsilon", "ours", "it repeats layer_norm_epsilon"),
    ("glm.*|deepseek32", r"[\w-]+.nextn_predict_layers", "theirs", "it is zero"),
    (
        "glm.*",
        "tokenizer.ggml.(bos|unknown)_token_id",
        "theirs",
        "the tokenizer has neither, and its template writes [gMASK]",
    ),
    (
        "granite_hybrid|nemotron.*",
        r"\w+.rope.(dimension_count|freq_base|scaling.finetuned)",
        "theirs",
        "nothing is rotated",
    ),
    ("mistral3", r"\w+.rope.scaling.yarn_beta_\w+", "theirs", "they are llama.cpp's defaults"),
    ("muse", r"[\w-]+.attention.sliding_window_pattern", "theirs", "it is llama.cpp's default"),
    ("smollm3", r"\w+.attention.rope_pattern", "theirs", "llama.cpp does not read it"),
    ("phi3", r"\w+.attention.(key|value)_length", "ours", "they are llama.cpp's defaults"),
    ("phi3", r"\w+.attention.sliding_window", "theirs", "llama.cpp ignores it"),
    ("deepseek41?", "general.file_type", "both", "--type f32 widens our experts, and not the converter's"),
]


@pytest.fixture(scope="module")
def gemma3_tokenizer(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return make_gemma3_tokenizer(tmp_path_factory.mktemp("gemma3_tokenizer"), EVALUATION_TEXT, VOCABULARY)


def keys_of(path):
    fields = gguf.GGUFReader(path).fields
    return {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}


def differences(ours, theirs):
    for key in sorted(ours.keys() | theirs.keys()):
        if key not in theirs or key not in ours:
            yield key, "ours" if key in ours else "theirs"
        elif not np.array_equal(ours[key], theirs[key]):
            yield key, "both"


@pytest.mark.parametrize("name", CONFIGS)
def test_every_key_is_the_converters_or_has_a_reason(request, tmp_path, name):
    kind = (
        name.removesuffix("moe").partition("_")[0]
        if "gemma" in name
        else "glm"
        if name.startswith("glm")
        else "small"
    )
    tokenizer = shutil.copytree(request.getfixturevalue(f"{kind}_tokenizer"), tmp_path / "words")
    (tokenizer / "README.md").write_text(CARD)
    generation = tokenizer / "generation_config.json"
    generation.write_text(
        json.dumps(GENERATION | (json.loads(generation.read_text()) if generation.exists() else {}))
    )
    (tokenizer / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (tokenizer / "additional_chat_templates").mkdir()
    (tokenizer / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    if name.startswith(("qwen", "mamba")):
        # Or else their classes in transformers add tokens for these, which the released vocabularies have.
        settings = tokenizer / "tokenizer_config.json"
        settings.write_text(
            json.dumps(json.loads(settings.read_text()) | {"unk_token": None, "pad_token": None})
        )
    config = CONFIGS[name] | {"vocab_size": VOCABULARY}
    if name == "deepseek4":
        checkpoint = make_dsv4(tmp_path / "tiny", config, tokenizer, "mxfp4")
    elif name == "deepseek41":
        checkpoint = make_dsv41(tmp_path / "tiny", config, tokenizer)
    else:
        checkpoint = make_tiny(tmp_path / "tiny", config, tokenizer)
    converted_by_llama_cpp(checkpoint, tmp_path)
    denforge("convert", checkpoint, "-o", tmp_path / "ours.gguf", "--type", "f32")
    ours, theirs = keys_of(tmp_path / "ours.gguf"), keys_of(tmp_path / "theirs.gguf")

    def has_reason(key, whose):
        return any(
            re.fullmatch(models, name) and re.fullmatch(keys, key) and whose == side
            for models, keys, side, _ in REASONS
        )

    unexplained = [
        f"{key} ({whose}): {str(ours.get(key))[:60]} here, {str(theirs.get(key))[:60]} there"
        for key, whose in differences(ours, theirs)
        if not has_reason(key, whose)
    ]
    assert not unexplained, "\n".join(unexplained)
    assert ours["general.sampling.top_k"] == 20 and ours["general.base_model.count"] == 2
    if name in FAMILIES:
        flags = ["--reference", checkpoint, "--ctx", 64, "--windows", 1]
        assert denforge("verify", tmp_path / "theirs.gguf", *flags)["kld"]["mean"] < 1e-6
