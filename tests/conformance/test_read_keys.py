"""What llama.cpp's loader reads, listed from its source: no key may change its logits and pass `verify`,
and every layout of the same weights passes."""

import functools
import json
import re

import gguf
import numpy as np
import pytest

from conftest import EVALUATION_TEXT, TOLERANCE, VOCABULARY, Logits, assert_close
from judges import DENFORGE, LLAMA_SOURCE, denforge, llama, llama_convert, run
from make_dsv4 import make_dsv4
from make_dsv41 import make_dsv41
from make_tiny import make_gemma3_tokenizer, make_tiny
from test_keys import CONFIGS

SOURCE = LLAMA_SOURCE / "src"
FILES = {
    "granitemoe": "granite-moe",
    "granitehybrid": "granite-hybrid",
    "nemotron_h_moe": "nemotron-h",
    "glm4moe": "glm4-moe",
    "gpt-oss": "openai-moe",
}
# One model for each of llama.cpp's architectures.
MODELS = [
    name
    for name in CONFIGS
    if name
    not in (
        "mistral",
        "granite_shared",
        "gemma3_with_tower",
        "gemma4",
        "gemma4_small",
        "glm_shared",
        "glm_flash",
        "kimi",
    )
]
NEW_VALUES = {
    "bool": ["bool:true", "bool:false"],
    "float": ["f32:0.5"],
    "std::string": ["str:yarn", "str:zxyt"],
}
# Each tensor that a file may leave out, or have besides, and why `verify` is right about it.
OPTIONAL_TENSORS = {
    r"attn_qkv(_gate)?|attn_gate|ssm_beta_alpha_cat|ffn_gate_up_exps": "the tests below fuse and split them",
    r"output|nextn_\w+": "the embedding or the model's own ends serve instead",
    r"\w+\.(scale|input_scale)": "a tensor scale is applied, and exact arithmetic needs no input scale",
    r"\w+\.bias|rope_\w+|attn_v|ffn_gate_(inp|exps)|ffn_latent_\w+|layer_out_scale|indexer_\w+": (
        "it changes what is computed, so a file must have it just if the source does"
    ),
    r"ssm_in": "it is an early layout of Qwen3-Next, and denforge names the tensor that such a file lacks",
    r"cls_out|dense_[23]_out": "it is for a model that denforge refuses as a source",
}


@functools.cache
def text_of(name):
    return (SOURCE / name).read_text()


def loader_of(architecture):
    own = text_of(f"models/{FILES.get(architecture, architecture).replace('_', '-')}.cpp")
    return own + (text_of("models/deepseek4.cpp") if architecture == "deepseek41" else "")


def keys_read(architecture):
    """Each with the C++ type of what it is read into."""
    names = dict(re.findall(r'\{\s*(LLM_KV_\w+),\s*"([^"]+)"', text_of("llama-arch.cpp")))
    code = loader_of(architecture)
    for function in ["load_hparams", *re.findall("load_swa_pattern", code)]:
        code += re.search(rf"(?s)::{function}\(.*?\n}}", text_of("llama-model.cpp"))[0]
    declarations = code + text_of("llama-hparams.h")
    for constant, target in re.findall(r"get_key\w*\(\s*(LLM_KV_\w+),\s*([\w.]+)", code):
        declared = re.search(rf"(bool|float|std::string)(, \w+>)?\s+{target.split('.')[-1]}\b", declarations)
        if names[constant].startswith("%s."):
            yield names[constant] % architecture, declared and declared[1]


def other_values(field, kind):
    if field is None:
        return NEW_VALUES.get(kind, ["u32:2"])
    value = field.contents()
    if isinstance(value, list):
        return [json.dumps([not value[0] if isinstance(value[0], bool) else value[0] + 1, *value[1:]])]
    if isinstance(value, str):
        return NEW_VALUES["std::string"]
    return [json.dumps(not value if isinstance(value, bool) else 2 * value or 1)]


def checkpoint_of(request, folder, name):
    tokenizer = request.getfixturevalue("gemma4_tokenizer" if "gemma4" in name else "small_tokenizer")
    if name == "gemma3":
        tokenizer = make_gemma3_tokenizer(
            request.getfixturevalue("tmp_path_factory").mktemp("words"), EVALUATION_TEXT, VOCABULARY
        )
    config = CONFIGS[name] | {"vocab_size": VOCABULARY}
    if name == "deepseek4":
        return make_dsv4(folder, config, tokenizer, "mxfp4")
    return (make_dsv41 if name == "deepseek41" else make_tiny)(folder, config, tokenizer)


def edited(sound, out, settings):
    """`None` if denforge refuses to write such a file."""
    flags = [word for setting in settings for word in ("--set", setting)]
    return (
        out
        if run(DENFORGE, "edit", sound, *flags, "-o", out, "--force", codes=(0, 1, 2)).returncode == 0
        else None
    )


@pytest.mark.parametrize("name", MODELS)
def test_no_key_changes_llama_cpps_logits_and_passes(request, tmp_path, name):
    sound = tmp_path / "sound.gguf"
    denforge("convert", checkpoint_of(request, tmp_path / "tiny", name), "-o", sound, "--mmproj", "none")
    fields = gguf.GGUFReader(sound).fields
    architecture = fields["general.architecture"].contents()
    keys = dict(keys_read(architecture))
    assert len(keys) > 30
    settings = [
        f"{key}={value}" for key, kind in keys.items() for value in other_values(fields.get(key), kind)
    ]
    files = {
        setting: edited(sound, tmp_path / f"{index}.gguf", [setting])
        for index, setting in enumerate(settings)
    }
    files = {setting: file for setting, file in files.items() if file}
    flags = ["--reference", sound, "--ctx", 4, "--windows", 1, "--json"]
    verdicts = json.loads(run(DENFORGE, "verify", *files.values(), *flags, codes=(0, 1)).stdout)["files"]
    passed = [setting for setting, verdict in zip(files, verdicts, strict=True) if verdict["passed"]]
    assert f"{architecture}.attention.causal=bool:false" in files.keys() - passed

    logits = Logits(tmp_path, np.arange(40) * 37, window=40)
    expected = logits.llama(sound)

    def changes(file):
        try:
            return not np.abs(logits.llama(file) - expected).max() < TOLERANCE
        except RuntimeError:
            return True

    # The last value of a key counts, and none has more than two.
    together = [edited(sound, tmp_path / f"all{step}.gguf", passed[::step]) for step in (1, -1)]
    assert not any(map(changes, together)), [setting for setting in passed if changes(files[setting])]


@pytest.mark.parametrize(
    "architecture",
    sorted(
        set(FILES)
        | {
            "llama",
            "granite",
            "qwen2",
            "qwen3",
            "qwen3moe",
            "qwen35",
            "qwen35moe",
            "gemma3",
            "gemma4",
            "cohere2moe",
            "deepseek2",
            "deepseek32",
            "glm-dsa",
            "deepseek41",
            "mamba2",
            "qwen4exp",
            "qwen3next",
            "qwen3vl",
            "qwen3vlmoe",
            "glm5-next",
            "mistral3",
            "muse-glimmer",
            "minimax-m2",
            "phi3",
            "smollm3",
        }
    ),
)
def test_every_optional_tensor_is_accounted_for(architecture):
    code = loader_of(architecture)
    optional = re.findall(r'create_tensor\(tn\(LLM_TENSOR_(\w+),\s*"(\w+)".*NOT_REQUIRED', code)
    names = {f"{stem.lower()}.{leaf}".removesuffix(".weight") for stem, leaf in optional}
    assert "create_tensor" in code and not [
        name for name in names if not any(re.fullmatch(known, name) for known in OPTIONAL_TENSORS)
    ]
    assert set(re.findall(r"create_tensor_(\w+)", code)) <= {"qkv", "gate_up_exps"}


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen35moe"])
def test_the_converters_fused_layouts_pass(request, tmp_path, name):
    checkpoint = checkpoint_of(request, tmp_path / "tiny", name)
    fused = tmp_path / "fused.gguf"
    llama_convert(checkpoint, fused, "f32", "--fuse-qkv", "--fuse-gate-up-exps", splitter="gpt-2")
    names = " ".join(tensor.name for tensor in gguf.GGUFReader(fused).tensors)
    assert "attn_qkv.weight" in names and ("gate_up_exps" in names) == ("moe" in name)
    assert (
        denforge("verify", fused, "--reference", checkpoint, "--ctx", 64, "--windows", 1)["kld"]["mean"]
        < 1e-6
    )


@pytest.mark.parametrize("kind", ["F32", "Q4_0"])
def test_latent_attention_in_one_piece_passes(request, tmp_path, kind):
    """As converters wrote DeepSeek V3 before llama.cpp cached the latent."""
    checkpoint = checkpoint_of(request, tmp_path / "tiny", "deepseek3")
    denforge("convert", checkpoint, "-o", tmp_path / "new.gguf", "--type", "f32")
    reader = gguf.GGUFReader(tmp_path / "new.gguf")
    keys = {key: field for key, field in reader.fields.items() if not key.startswith(("GGUF.", "denforge."))}
    for side in ("key", "value"):
        keys[f"deepseek2.attention.{side}_length"] = keys.pop(f"deepseek2.attention.{side}_length_mla")
    keys["deepseek2.attention.head_count_kv"] = keys["deepseek2.attention.head_count"]
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    for name in [name for name in tensors if "attn_k_b" in name]:
        halves = [tensors.pop(name).transpose(0, 2, 1), tensors.pop(name.replace("k_b", "v_b"))]
        tensors[name.replace("k_b", "kv_b")] = np.concatenate(halves, axis=1).reshape(-1, halves[1].shape[2])
    writer = gguf.GGUFWriter(tmp_path / "old.gguf", keys.pop("general.architecture").contents())
    for key, field in keys.items():
        writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for name, data in tensors.items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    old = tmp_path / "rounded.gguf"
    llama("llama-quantize", tmp_path / "old.gguf", old, kind)
    assert denforge("verify", old, "--reference", checkpoint, "--ctx", 64, "--windows", 2, "--max-kld", 9)[
        "passed"
    ]
    if kind == "F32":
        logits = Logits(tmp_path, np.arange(40) * 37, window=40)
        assert_close(logits.llama(old), {"denforge": logits.denforge(old)})
