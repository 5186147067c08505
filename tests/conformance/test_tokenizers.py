"""Token ids against the source tokenizer's, from denforge and from llama.cpp reading denforge's GGUF."""

import base64
import json
import random
import re
import shutil
import unicodedata

import gguf
import pytest
import sentencepiece
import tiktoken
from huggingface_hub import hf_hub_download
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from conftest import EVALUATION_TEXT, train_byte_level
from judges import LLAMA_SOURCE, ROOT, denforge, llama

TEXTS = [
    EVALUATION_TEXT.read_text(),
    "a  1 b   22 333 4444 3.14159\t\tx\r\n\r\n" + " " * 37 + "y \n \n",
    "I'LL say it's naïve: cafe\u0301, Ærø, 世界, 🦀🚀, ２３ and camelCase!!!",
]
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
WORDS = rf"{CONTRACTIONS}|{LEAD}\p{{L}}+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PUNCTUATION = r" ?[^\s\p{L}\p{N}]+"
ADD_BOS = processors.TemplateProcessing(single="<|begin|> $A", special_tokens=[("<|begin|>", 0)])


def split_by(*patterns, behavior="isolated"):
    splits = [pre_tokenizers.Split(Regex(pattern), behavior, behavior == "removed") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*splits, to_bytes])


QWEN35 = rf"{CONTRACTIONS}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
TINY_AYA = [
    r"\d{1,3}(?=(?:\d{3})*\b)",
    rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTIONS}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTIONS}?"
    rf"|\p{{N}}{{1,3}}|{PUNCTUATION}[\r\n/]*|{SPACES}",
]
# The released file spells its line breaks as the characters themselves.
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]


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
    "qwen35": (split_by(QWEN35, behavior="removed"), {"normalizer": normalizers.NFC()}, False),
    "tiny_aya": (split_by(*TINY_AYA), {"post_processor": ADD_BOS}, False),
    "deepseek-v3": (
        split_by(*DEEPSEEK),
        {"normalizer": normalizers.Sequence([]), "post_processor": processors.ByteLevel()},
        False,
    ),
}
ALIASES = {"gpt-2": ["mpt", "olmo"], "tiny_aya": ["cohere2moe"], "deepseek-v3": ["joyai-llm"]}
PIECES = [
    *"aZéÉßǅʰ_'’-/.,!#$€+ \t\r\n\u00a0\u3000\u0301\u0e31\u200d\u00ad世龥龦のカー한кЖم🦀",
    *["0", "12", "345", "6789", "٣", "２", "²", "½", "Ⅷ", "'s", "'LL", "px", "The", "HTTP", "<think>"],
    *["  ", "     ", "\r\n", "\n\n"],
]


def jumble():
    """Every kind of character that a splitter tells apart, beside every other."""
    return "x" + "".join(random.Random(0).choices(PIECES, k=20_000))


def with_splitter_name(file, name):
    reader, renamed = gguf.GGUFReader(file), file.with_stem(name)
    writer = gguf.GGUFWriter(renamed, "llama")
    for key, field in reader.fields.items():
        if key.startswith(("llama.", "tokenizer.")):
            writer.add_key_value(key, name if key == "tokenizer.ggml.pre" else field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return renamed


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
    ours_only.append(jumble())
    if name == "tiny_aya":
        # llama.cpp only approximates this splitter's rule for digits.
        ours_only += texts
        texts = [re.sub(r"\d", "", text) for text in texts]
    file = check_ids(tiny(folder), lambda text: source.encode(text).ids, texts, ours_only)
    assert denforge("inspect", file)["metadata"]["tokenizer.ggml.pre"] == name


@pytest.mark.parametrize("name", ["gpt-2", "qwen35", "tiny_aya", "deepseek-v3"])
def test_every_cut_under_every_name(tiny, folder, name):
    """Trained on the text itself until each word is one token, so that any other cut gives other ids."""
    splitter, settings, _ = BYTE_LEVEL[name]
    source = Tokenizer(models.BPE())
    source.pre_tokenizer, source.normalizer = splitter, settings.get("normalizer")
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=32000, initial_alphabet=alphabet, show_progress=False)
    source.train_from_iterator([jumble()], trainer)
    source.save(str(folder / "tokenizer.json"))
    file = check_ids(tiny(folder, vocab_size=32000), lambda text: source.encode(text).ids, [], [jumble()])
    (folder / "text.txt").write_text(jumble())
    flags = ["--text", folder / "text.txt", "--ctx", 16, "--windows", 1]
    assert denforge("verify", file, "--reference", file.parent / "tiny", *flags)["passed"]
    for alias in ALIASES.get(name, []):
        found = denforge("run", with_splitter_name(file, alias), "-n", 0, "-p", jumble())["prompt_ids"]
        assert found == source.encode(jumble()).ids, alias


@pytest.mark.parametrize("patterns", [TINY_AYA, DEEPSEEK])
def test_a_splitter_that_drops_text_is_refused(tiny, folder, patterns):
    train_byte_level(folder, split_by(*patterns, behavior="removed"))
    with pytest.raises(RuntimeError, match="pre-tokenizer is not one that llama.cpp knows"):
        denforge("convert", tiny(folder), "-o", folder / "ours.gguf")


def test_kimis_tiktoken_model(tiny, folder):
    trained = train_byte_level(folder, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    (folder / "tokenizer.json").unlink()
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    vocabulary = trained.get_vocab(with_added_tokens=False)
    tokens = [bytes(map(byte_of.get, token)) for token in sorted(vocabulary, key=vocabulary.get)[2:]]
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_text("".join(lines))
    specials = {"[BOS]": len(tokens), "[EOS]": len(tokens) + 1, "<|im_end|>": len(tokens) + 3}
    added = {id: {"content": text, "special": True} for text, id in specials.items()}
    settings = {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    upper, lower = (
        rf"[{kinds}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for kinds in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
    )
    words = [rf"{LEAD}{upper}*{lower}+{CONTRACTIONS}?", rf"{LEAD}{upper}+{lower}*{CONTRACTIONS}?"]
    pattern = "|".join([r"\p{Han}+", *words, r"\p{N}{1,3}", rf"{PUNCTUATION}[\r\n]*", SPACES])
    ranks = {token: rank for rank, token in enumerate(tokens)}
    source = tiktoken.Encoding("tiny", pat_str=pattern, mergeable_ranks=ranks, special_tokens=specials)
    # llama.cpp only approximates this pattern: it cuts at marks, and not between cases.
    texts = [TEXTS[0][:2000], TEXTS[1], "世界 is the world<|im_end|>"]
    check_ids(tiny(folder), lambda text: source.encode(text, allowed_special="all"), texts, TEXTS)


def test_gpt_neox(tiny, folder):
    for name in ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]:
        shutil.copyfile(hf_hub_download("EleutherAI/pythia-70m", name), folder / name)
    source = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [unicodedata.normalize("NFC", text) for text in TEXTS] + ["a<|endoftext|>   b|||IP_ADDRESS|||"]
    runs = "".join(f"x{' ' * length}" for length in range(60))
    checkpoint = tiny(folder, vocab_size=50288)
    check_ids(checkpoint, lambda text: source.encode(text).ids, texts, [*TEXTS, runs, jumble()])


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


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.model.v3"])
def test_sentencepiece_from_tokenizer_model(tiny, folder, llama2, name):
    (folder / name).write_bytes(llama2.SerializeToString())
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


def test_gemma4(tiny, gemma4_tokenizer):
    """Its files add no BOS, but the model needs one, and llama.cpp always adds it."""
    source = Tokenizer.from_file(str(gemma4_tokenizer / "tokenizer.json"))
    texts, bos = (
        [*TEXTS, "  spaced", "<|turn>a <|channel> b<turn|>\n\n\nc", jumble()],
        source.token_to_id("<bos>"),
    )
    file = check_ids(
        tiny(gemma4_tokenizer), lambda text: [bos, *source.encode(text, add_special_tokens=False).ids], texts
    )
    assert denforge("inspect", file)["metadata"]["tokenizer.ggml.model"] == "gemma4"


@pytest.mark.parametrize(
    ("name", "rows", "separator", "separator_id", "start"),
    [
        ("qwen2", 151936, "<|endoftext|>", 151643, []),
        ("qwen35", 151936, "<|endoftext|>", 151643, []),
        ("gemma-4", 262144, "<pad>", 0, [2]),
    ],
)
def test_a_released_vocabulary(tiny, tmp_path, name, rows, separator, separator_id, start):
    """llama.cpp ships these with some texts, and the ids that the source tokenizers gave for them."""
    vocabulary, file = LLAMA_SOURCE / f"models/ggml-vocab-{name}.gguf", tmp_path / "ours.gguf"
    texts = vocabulary.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = vocabulary.with_suffix(".gguf.out").read_text().split("\n")[: len(texts)]
    expected = [id for line in lines for id in [*map(int, line.split()), separator_id]]
    denforge("convert", tiny(vocab_size=rows, hidden_size=8), "-o", file, "--tokenizer", vocabulary)
    found = denforge("run", file, "-n", 0, "-p", "".join(text + separator for text in texts))["prompt_ids"]
    assert len(texts) > 40 and found == start + expected


@pytest.mark.parametrize(
    "name",
    [
        "Qwen-Qwen2.5-7B-Instruct",
        "Qwen-Qwen3-0.6B",
        "Qwen3.5-4B",
        "google-gemma-4-31B-it",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "openai-gpt-oss-120b",
        "GLM-4.7-Flash",
        "Kimi-K2-Thinking",
        "MiniMax-M2",
        "muse-glimmer",
        "microsoft-Phi-3.5-mini-instruct",
        "mistralai-Ministral-3-14B-Reasoning-2512",
    ],
)
def test_a_released_chat_template(tiny, gemma4_tokenizer, name):
    checkpoint = tiny(gemma4_tokenizer)
    shutil.copyfile(LLAMA_SOURCE / f"models/templates/{name}.jinja", checkpoint / "chat_template.jinja")
    source = AutoTokenizer.from_pretrained(checkpoint)
    expected = source.apply_chat_template(
        [{"role": "user", "content": " Hi there "}], add_generation_prompt=True
    )
    assert (
        denforge("run", checkpoint, "-n", 0, "--chat", "-p", " Hi there ")["prompt_ids"]
        == expected["input_ids"]
    )


def test_every_pre_tokenizer_that_we_name_cuts_as_llama_cpp_does(tiny, folder):
    """Every pair of bytes in the text is a token, so that most other cuts give other ids."""
    text = (
        TEXTS[1]
        + "I'LL say it's naïve, 世界 のカー 3.14159 1234567 camelCase HTTPServer a/b!!\n\n(x) $5 한글"
    )
    source = Tokenizer(models.BPE())
    source.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    source.train_from_iterator([text[start : start + 3] for start in range(len(text))], trainer)
    source.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    source.save(str(folder / "tokenizer.json"))
    file, prompt = folder / "ours.gguf", folder / "prompt.txt"
    denforge("convert", tiny(folder, hidden_size=8, num_hidden_layers=1), "-o", file)
    table = (ROOT / "runtime/src/tokenizer/splitters.rs").read_text()
    names = " ".join(re.findall(r'new\(\s*"([^"]*)"', table)).replace("\\", "").split()
    assert len(names) > 80
    differing = []
    for name in names:
        # llama.cpp only approximates their rule for digits.
        probe = re.sub(r"\d", "", text) if name in ("tiny_aya", "cohere2moe") else text
        # Nor does it cut between cases for Kimi.
        probe = probe.lower() if name == "kimi-k2" else probe
        prompt.write_bytes(probe.encode())
        renamed = folder / "renamed.gguf"
        denforge("edit", file, "--set", f"tokenizer.ggml.pre={name}", "-o", renamed, "--force")
        theirs = llama("llama-tokenize", "-m", renamed, "--ids", "--no-escape", "--binary-file", prompt)
        if denforge("run", renamed, "-n", 0, "-p", probe)["prompt_ids"] != json.loads(theirs):
            differing.append(name)
    assert differing == []
