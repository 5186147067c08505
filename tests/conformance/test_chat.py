"""Added tokens, stop tokens and templates, against transformers and llama.cpp."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import processors
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from conftest import train_byte_level
from judges import LLAMA_SOURCE, denforge, llama

WEATHER = {"name": "weather", "description": "Für eine Stadt", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": WEATHER}]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(id, **arguments):
    return {"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}}


CALLS = [call("a", city="Köln", days=2), call("b", city="Oslo", hours=[1, 2])]
CHATS = {
    "one_turn": ([say("user", "Hi")], None),
    "two_turns": (
        [
            say("system", "Be brief."),
            say("user", "Hi"),
            say("assistant", "Hello", reasoning_content="Greet."),
            say("user", "Bye"),
        ],
        None,
    ),
    "tools": (
        [
            say("system", "Be brief."),
            say("user", "Weather?"),
            say("assistant", "", reasoning_content="Look it up.", tool_calls=CALLS),
            say("tool", "Rain", tool_call_id="a"),
            say("tool", "Snow", tool_call_id="b"),
        ],
        TOOLS,
    ),
}


@pytest.mark.parametrize(("thinks", "release"), [(False, "V4"), (True, "V4"), (True, "V4-Flash-0731")])
def test_deepseek4_gets_a_template_that_renders_what_llama_cpps_copy_of_its_encoder_does(
    tiny_dsv4, thinks, release
):
    checkpoint, _ = tiny_dsv4()
    checkpoint = checkpoint.rename(checkpoint.with_name(release))
    file = checkpoint.parent / "ours.gguf"
    assert denforge("convert", checkpoint, "-o", file)["warnings"] == []
    ours = denforge("inspect", file)["metadata"]["tokenizer.chat_template"]
    theirs = (LLAMA_SOURCE / f"models/templates/deepseek-ai-DeepSeek-{release}.jinja").read_text()

    def render(template, messages, tools, **effort):
        options = {"add_generation_prompt": True, "enable_thinking": thinks} | effort
        bos = "<｜begin▁of▁sentence｜>"
        return render_jinja_template([messages], tools, chat_template=template, bos_token=bos, **options)[0][
            0
        ]

    for messages, tools in CHATS.values():
        assert render(ours, messages, tools) == render(theirs, messages, tools)
    for effort in ("low", "high", "max"):
        found, expected = (render(each, *CHATS["tools"], reasoning_effort=effort) for each in (ours, theirs))
        assert found == expected

    expected = render(theirs, *CHATS["one_turn"])
    # llama.cpp turns thinking on by default, and denforge does not.
    if thinks:
        assert expected in llama(
            "llama-completion", "-m", file, "--jinja", "-st", "-p", "Hi", "-n", 1, "-c", 256
        )
    else:
        ids = AutoTokenizer.from_pretrained(checkpoint).encode(expected, add_special_tokens=False)
        assert denforge("run", file, "--chat", "-p", "Hi", "-n", 0)["prompt_ids"] == ids


def test_tokens_that_only_the_settings_list_get_the_ids_of_transformers(tiny, tmp_path):
    checkpoint = tiny()
    size = len(AutoTokenizer.from_pretrained(checkpoint))
    added = {
        size: {"content": "<plan>", "special": False},
        size + 1: {"content": "<|tool|>", "special": True},
    }
    settings = checkpoint / "tokenizer_config.json"
    more = {"added_tokens_decoder": added, "pad_token": "<|pad|>"}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | more))
    text = "a<plan>b <|tool|>c<|pad|>"
    expected = AutoTokenizer.from_pretrained(checkpoint).encode(text)
    assert {size, size + 1, size + 2} <= set(expected)
    file = tmp_path / "ours.gguf"
    denforge("convert", checkpoint, "-o", file, "--windows", 1)
    assert denforge("run", file, "-n", 0, "-p", text)["prompt_ids"] == expected
    assert json.loads(llama("llama-tokenize", "-m", file, "--ids", "-p", text)) == expected


def test_llama_cpp_generates_from_a_model_whose_tokenizer_appends_eos(tiny, tmp_path):
    (tmp_path / "words").mkdir()
    appends = processors.TemplateProcessing(single="$A <|end|>", special_tokens=[("<|end|>", 1)])
    train_byte_level(tmp_path / "words", ByteLevel(add_prefix_space=False), {"post_processor": appends})
    file = tmp_path / "ours.gguf"
    assert "EOS" in str(denforge("convert", tiny(tmp_path / "words"), "-o", file)["warnings"])
    assert len(llama("llama-completion", "-m", file, "-p", "Once", "-n", 4, "-c", 64, "-no-cnv").strip()) > 4


@pytest.mark.parametrize(("marks", "goes_on"), [(["<|return|>", "<|call|>"], True), ([], False)])
def test_gpt_osss_answer_goes_on_after_its_reasoning(tiny, tmp_path, marks, goes_on):
    """A model that says nothing but <|end|>, which ends a whole answer unless there are those two as well."""
    (tmp_path / "words").mkdir()
    tokenizer = train_byte_level(tmp_path / "words", ByteLevel(add_prefix_space=False))
    tokenizer.add_special_tokens(marks)
    tokenizer.save(str(tmp_path / "words/tokenizer.json"))
    (tmp_path / "words/tokenizer_config.json").write_text(json.dumps({"eos_token": "<|begin|>"}))
    checkpoint, file = tiny(tmp_path / "words"), tmp_path / "ours.gguf"
    tensors = load_file(checkpoint / "model.safetensors")
    tensors["model.embed_tokens.weight"][:] = 100
    tensors["lm_head.weight"][tokenizer.token_to_id("<|end|>")] = torch.ones(128)
    save_file(tensors, checkpoint / "model.safetensors")
    denforge("convert", checkpoint, "-o", file, "--no-verify")
    assert (len(denforge("run", file, "-p", "Hi", "-n", 3, "--temp", 0)["generated_ids"]) == 3) == goes_on
    theirs = llama(
        "llama-completion", "-m", file, "-p", "Hi", "-n", 3, "-c", 64, "--temp", 0, "-no-cnv", "-sp"
    )
    assert (theirs.count("<|end|>") == 3) == goes_on
