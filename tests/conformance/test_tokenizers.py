"""Token ids against the source tokenizer's, from denforge and from llama.cpp reading denforge's GGUF."""

import json
import unicodedata

import gguf
import pytest
import sentencepiece
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from conftest import EVALUATION_TEXT, train_byte_level
from judges import LLAMA_SOURCE, denforge, llama

TEXTS = [
    EVALUATION_TEXT.read_text(),
    "a  1 b   22 333 4444 3.14159\t\tx\r\n\r\n" + " " * 37 + "y \n \n",
    "I'LL say it's naïve: cafe\u0301, Ærø, 世界, 🦀🚀, ２３ and camelCase!!!",
]
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{LEAD}\p{{L}}+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PUNCTUATION = r" ?[^\s\p{L}\p{N}]+"
ADD_BOS = processors.TemplateProcessing(single="<|begin|> $A", special_tokens=[("<|begin|>", 0)])


def split_by(pattern):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


# name: splitter, other parts of the tokenizer, ignore_merges
BYTE_LEVEL = {
    "gpt-2": (pre_tokenizers.ByteLevel(add_prefix_space=False), {}, False),
    "llama-bpe": (
        split_by(rf"{WORDS}|\p{{N}}{{1,3}}|{PUNCTUATION}[\r\n]*|{SPACES}"),
        {"post_processor": ADD_BOS},
        True,
    ),
    "qwen2": (
        split_by(rf"{WORDS}|\p{{N}}|{PUNCTUATION}[\r\n]*|{SPACES}"),
        {"normalizer": normalizers.NFC()},
        False,
    ),
    "tekken": (
        split_by(rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}|{PUNCTUATION}[\r\n/]*|{SPACES}"),
        {},
        True,
    ),
}


def check_ids(checkpoint, expected_of, texts, ours_only=()):
    file, prompt = checkpoint.parent / "ours.gguf", checkpoint.parent / "prompt.txt"
    denforge("convert", checkpoint, "-o", file)
    for text in [*texts, *ours_only]:
        assert denforge("run", file, "-n", 0, "-p", text)["prompt_ids"] == expected_of(text), text[:50]
    for text in texts:
        prompt.write_bytes(text.encode())
        found = llama("llama-tokenize", "-m", file, "--ids", "--no-escape", "--binary-file", prompt)
        assert json.loads(found) == expected_of(text), text[:50]
    return file


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tokenizer").mkdir()
    return tmp_path / "tokenizer"


def test_smollm2(smol, tiny, folder):
    for file in smol.glob("tokenizer*.json"):
        (folder / file.name).write_bytes(file.read_bytes())
    source = Tokenizer.from_file(str(smol / "tokenizer.json"))
    texts = [*TEXTS, "<|im_start|>user\n hi <|im_end|>\n<reponame>x"]
    file = check_ids(tiny(folder, vocab_size=49152), lambda text: source.encode(text).ids, texts)
    chat = AutoTokenizer.from_pretrained(smol).apply_chat_template(
        [{"role": "user", "content": "Hi there"}], add_generation_prompt=True, tokenize=False
    )
    assert denforge("run", file, "-n", 0, "--chat", "-p", "Hi there")["prompt_ids"] == source.encode(chat).ids


@pytest.mark.parametrize("name", BYTE_LEVEL)
def test_a_known_splitter_with_a_new_vocabulary(tiny, folder, name):
    splitter, settings, ignore_merges = BYTE_LEVEL[name]
    source = train_byte_level(folder, splitter, settings, ignore_merges=ignore_merges)
    texts = [*TEXTS, "a <|end|> b<think>c <|end|><|end|>"]
    # llama.cpp does not normalize text for BPE, so a decomposed letter is checked on denforge alone.
    ours_only = [texts.pop(2)] if "normalizer" in settings else []
    texts += [unicodedata.normalize("NFC", text) for text in ours_only]
    file = check_ids(tiny(folder), lambda text: source.encode(text).ids, texts, ours_only)
    assert denforge("inspect", file)["metadata"]["tokenizer.ggml.pre"] == name


@pytest.fixture(scope="module")
def llama2():
    """Llama 2's tokenizer.model, rebuilt from the vocabulary that llama.cpp ships."""
    fields = gguf.GGUFReader(LLAMA_SOURCE / "models/ggml-vocab-llama-spm.gguf").fields
    model = sentencepiece_model_pb2.ModelProto(
        trainer_spec={"model_type": "BPE", "byte_fallback": True},
        normalizer_spec={"name": "identity", "remove_extra_whitespaces": False},
    )
    columns = [fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "scores", "token_type")]
    for piece, score, kind in zip(*columns, strict=True):
        model.pieces.add(piece=piece, score=score, type=kind)
    return model


def test_sentencepiece_from_tokenizer_model(tiny, folder, llama2):
    (folder / "tokenizer.model").write_bytes(llama2.SerializeToString())
    source = sentencepiece.SentencePieceProcessor(model_proto=llama2.SerializeToString())
    check_ids(tiny(folder, vocab_size=32000), lambda text: [1, *source.encode(text)], [*TEXTS, "  spaced"])


@pytest.mark.parametrize("style", ["legacy", "metaspace"])
def test_sentencepiece_from_tokenizer_json(tiny, folder, llama2, style):
    ids = {piece.piece: index for index, piece in enumerate(llama2.pieces)}
    pairs = [
        (-piece.score, index, ids[left], left, right)
        for index, piece in enumerate(llama2.pieces)
        for cut in range(1, len(piece.piece))
        if (left := piece.piece[:cut]) in ids and (right := piece.piece[cut:]) in ids
    ]
    merges = [pair[3:] for pair in sorted(pairs)]
    source = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    source.add_special_tokens(["<unk>", "<s>", "</s>"])
    source.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    # llama.cpp always adds a space at the start and after a special token; Metaspace does not.
    edges = ["  spaced", "a</s>b </s> c"]
    if style == "legacy":
        source.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        texts, ours_only = TEXTS + edges, []
    else:
        source.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        texts, ours_only = TEXTS, edges
    source.save(str(folder / "tokenizer.json"))
    check_ids(tiny(folder, vocab_size=32064), lambda text: source.encode(text).ids, texts, ours_only)
