"""Answers, conversations and reference packs, against transformers."""

import json

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer

from conftest import reference_model, train_byte_level
from judges import LLAMA_SOURCE, ROOT, denforge, verdict
from make_tiny import LLAMA, make_tiny

PROMPTS = [json.loads(line) for line in (ROOT / "runtime/texts/prompts.jsonl").read_text().splitlines()]
SHORT = ["--ctx", 64, "--windows", 1, "--max-kld", 99]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def with_weights_of(file, model):
    """Llama's q and k stay as they are in these tests, so no rows need putting back in order."""
    from gguf import MODEL_ARCH, GGUFReader, dequantize, get_tensor_name_map

    names = get_tensor_name_map(MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    tensors = {tensor.name: tensor for tensor in GGUFReader(file).tensors}
    for name, weight in model.named_parameters():
        if "mlp" in name:
            tensor = tensors[names.get_name(name, try_suffixes=(".weight",))]
            weight.data = torch.tensor(dequantize(tensor.data, tensor.tensor_type))
    return model


@torch.no_grad()
def klds(source, rounded, ids, first):
    expected, found = (
        model(torch.tensor([ids])).logits[0, first - 1 : -1].log_softmax(-1) for model in (source, rounded)
    )
    return (expected.exp() * (expected - found)).sum(-1)


def test_the_kld_of_answers_and_their_starts_are_those_of_transformers(smol, tmp_path):
    file = tmp_path / "a.gguf"
    denforge("convert", smol, "-o", file, "--tensor-type", "ffn=q8_0", "--no-verify")
    source, rounded = reference_model(smol), with_weights_of(file, reference_model(smol))
    tokenizer = AutoTokenizer.from_pretrained(smol)
    prompts = [record["prompt"] for record in PROMPTS if "prompt" in record and "tools" not in record][::4]
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    batch = tokenizer.apply_chat_template(
        chats,
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
        tokenizer_kwargs={"padding_side": "left"},
    )
    start = batch["input_ids"].shape[1]
    written = [
        model.generate(**batch, do_sample=False, max_new_tokens=36)[:, start:] for model in (source, rounded)
    ]
    tokens, same = [], []
    for ids, mask, answer, own in zip(batch["input_ids"], batch["attention_mask"], *written, strict=True):
        prompt, answer = ids[mask.bool()].tolist(), answer.tolist()
        answer = answer[: [*answer, tokenizer.eos_token_id].index(tokenizer.eos_token_id) + 1]
        tokens.append(klds(source, rounded, prompt + answer, len(prompt)))
        same.append(answer[:32] == own.tolist()[: len(answer[:32])])
    listed = write_lines(tmp_path / "prompts.jsonl", [{"messages": chat} for chat in chats])
    found = verdict(file, smol, "--prompts", listed, "--answer-tokens", 36, *SHORT)["answers"]
    print(found["kld"], torch.cat(tokens).mean(), found["same_start"], same)
    assert found["scored_tokens"] == len(torch.cat(tokens))
    assert found["kld"]["mean"] == pytest.approx(torch.cat(tokens).mean().item(), rel=0.02)
    assert found["same_start"] == pytest.approx(sum(same) / len(same))


def test_a_conversation_with_tools_is_scored_on_the_assistants_turns(tmp_path):
    folder = tmp_path / "tokenizer"
    folder.mkdir()
    trained = train_byte_level(folder, pre_tokenizers.ByteLevel(add_prefix_space=False))
    trained.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    trained.save(str(folder / "tokenizer.json"))
    template = (LLAMA_SOURCE / "models/templates/Qwen-Qwen2.5-7B-Instruct.jinja").read_text()
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<|im_end|>", "chat_template": template})
    )
    checkpoint, file = make_tiny(tmp_path / "tiny", LLAMA | {"vocab_size": 2048}, folder), tmp_path / "a.gguf"
    denforge("convert", checkpoint, "-o", file, "--tensor-type", "ffn=q4_0", "--no-verify")
    tools = [
        {"type": "function", "function": {"name": "tide", "description": "Für <Häfen>", "parameters": {}}}
    ]
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest", "days": [1, 2]}}}
    messages = [
        {"role": "user", "content": "When is high water?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "14:05"},
        {"role": "assistant", "content": "At five past two."},
    ]
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    source, rounded = reference_model(checkpoint), with_weights_of(file, reference_model(checkpoint))

    def ids(count, **options):
        return tokenizer.apply_chat_template(messages[:count], tools=tools, **options)["input_ids"]

    # A line break follows the end of each turn.
    turns = [
        klds(source, rounded, ids(at + 1)[:-1], len(ids(at, add_generation_prompt=True))) for at in (1, 3)
    ]
    text = write_lines(tmp_path / "chat.jsonl", [{"messages": messages, "tools": tools}])
    found = verdict(file, checkpoint, "--text", text, "--activations", "f32")
    assert found["scored_tokens"] == len(torch.cat(turns))
    assert found["kld"]["mean"] == pytest.approx(torch.cat(turns).mean().item(), rel=1e-3)


PIECES = [
    "<go>",
    "<tool_call>",
    '{"name": "tide", "arguments": ',
    '{"days": 2}}',
    "</tool_call>",
    "<|end|>",
    '{"days": "2"}}',
]


def write_parrot(out, successors):
    """A model whose next token depends on its last one alone. Both are places in PIECES."""
    out.mkdir()
    tokenizer = train_byte_level(out, pre_tokenizers.ByteLevel(add_prefix_space=False))
    tokenizer.add_tokens(PIECES)
    tokenizer.save(str(out / "tokenizer.json"))
    (out / "chat_template.jinja").write_text("{{ tools | tojson if tools }}{{ messages[0].content }}<go>")
    config = {"architectures": ["LlamaForCausalLM"], "hidden_size": 32, "intermediate_size": 32}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 2048}
    (out / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    embedding, head = torch.full((2048, 32), 0.01), torch.full((2048, 32), 0.01)
    for piece, successor in successors.items():
        embedding[tokenizer.token_to_id(PIECES[piece]), piece] = 1
        head[tokenizer.token_to_id(PIECES[successor]), piece] = 3
    tensors = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": torch.ones(32)}
    tensors |= {f"model.layers.0.{norm}_layernorm": torch.ones(32) for norm in ("input", "post_attention")}
    matrices = [f"self_attn.{letter}" for letter in "qkvo"] + [
        f"mlp.{name}" for name in ("gate", "up", "down")
    ]
    tensors |= {f"model.layers.0.{name}_proj": torch.eye(32) / 100 for name in matrices}
    save_file({f"{name}.weight": tensor for name, tensor in tensors.items()}, out / "model.safetensors")
    denforge("convert", out, "-o", out.with_suffix(".gguf"))
    return out.with_suffix(".gguf")


@pytest.mark.parametrize(
    ("change", "counts", "warning"),
    [
        ({}, {}, None),
        ({4: 1}, {"loops": 6}, "it loops in 6 of 6"),
        ({2: 6}, {"broken_calls": 6}, "broken in 6 of 6"),
    ],
)
def test_loops_and_broken_calls_are_counted_beside_the_references(tmp_path, change, counts, warning):
    sound = {0: 1, 1: 2, 2: 3, 3: 4, 4: 5, 6: 4}
    source, file = write_parrot(tmp_path / "source", sound), write_parrot(tmp_path / "file", sound | change)
    tool = {"name": "tide", "parameters": {"type": "object", "properties": {"days": {"type": "integer"}}}}
    prompts = write_lines(
        tmp_path / "p.jsonl", [{"prompt": f"Port {port}?", "tools": [tool]} for port in range(6)]
    )
    report = verdict(file, source, "--prompts", prompts, "--answer-tokens", 64, *SHORT)
    expected = {"loops": 0, "unfinished": 0, "calls": 6, "broken_calls": 0}
    assert report["answers"]["reference"] == expected and report["answers"]["file"] == expected | counts
    complaints = [text for text in report["warnings"] if "answers" in text]
    assert len(complaints) == bool(warning) and all(warning in text for text in complaints)


def test_a_pack_gives_the_kld_of_the_source_for_fine_and_coarse_types(smol, tmp_path):
    files = [tmp_path / f"{kind}.gguf" for kind in ("q8_0", "q4_0", "q2_k")]
    for file in files:
        denforge(
            "quantize", smol, "-o", file, "--type", file.stem, "--pure", "--method", "fast", "--no-verify"
        )
    pack, flags = tmp_path / "smol.reference", ["--windows", 2, "--max-kld", 99]
    full = denforge("verify", *files, "--reference", smol, "--save-reference", pack, *flags)["files"]
    packed = denforge("verify", *files, "--reference", pack, *flags)["files"]
    for expected, found in zip(full, packed, strict=True):
        assert found["kld"]["mean"] == pytest.approx(expected["kld"]["mean"], rel=0.03)
        assert found["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-3)
