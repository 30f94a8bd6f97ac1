"""The tiny checkpoints' tokenizer: bytes, a few merges, and Qwen's special tokens."""

import json
import re
from functools import cache
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

TEMPLATE = (Path(__file__).parent / "chat_template.jinja").read_text()
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
SPECIAL += ["<|image_pad|>", "<|video_pad|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
PLAIN = 480  # ids below this are ordinary text
ID = {name: PLAIN + index for index, name in enumerate(SPECIAL + MARKERS)}
VOCAB_SIZE = 512  # as in Qwen, the model has more rows than the tokenizer has ids

_CORPUS = (
    """system user assistant You are a voice assistant for the home. Answer in plain text, and keep it short.
Turn on the kitchen light, set the brightness of the bedroom lamp, and tell me what the weather is like today.
{"type": "function", "function": {"name": "get_weather", "description": "The state of a device in an area",
"parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}}}
names: domain: areas: sensor switch temperature true false null number integer array items enum value
"""
    + "\n\n<function=name>\n<parameter=key>\n</parameter>\n</function>"
)


@cache
def _trained():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=PLAIN, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([_CORPUS], trainer)
    assert tokenizer.get_vocab_size() == PLAIN
    return tokenizer.to_str()


def tokenizer(extra=()):
    """`extra` are ordinary tokens that can be decoded, though no text encodes to them."""
    document = json.loads(_trained())
    vocabulary = document["model"]["vocab"]
    vocabulary.update(ID)
    for piece in extra:
        vocabulary.setdefault(piece, len(vocabulary))
    made = Tokenizer.from_str(json.dumps(document))
    made.add_special_tokens(SPECIAL)
    made.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    return made


def distinct_pieces(text):
    """Cuts a text into tokens that all differ, and of which only markers can occur in a prompt."""
    known, pieces = tokenizer().get_vocab(), []
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    rest = text
    while rest:
        unused = [re.escape(marker) for marker in MARKERS if marker not in pieces]
        run, *found = re.split(f"({'|'.join(unused) or '(?!)'})", rest, maxsplit=1)
        marker, rest = found or (None, "")
        first, piece = len(pieces), ""
        for letter in spell(run)[0][0] if run else "":
            piece += letter
            if piece not in known and piece not in pieces:
                pieces.append(piece)
                piece = ""
        while piece and len(pieces) > first and (piece in known or piece in pieces):
            piece = pieces.pop() + piece
        if piece in pieces and marker:  # too short to be new, so the marker is spelt out with it
            piece, marker = piece + marker, None
        pieces += [part for part in (piece, marker) if part]
    assert len(set(pieces)) == len(pieces), f"cannot script {text!r}"
    return pieces


def write_tokenizer(folder, extra=(), template=None):
    made = tokenizer(extra)
    made.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": SPECIAL[2],
        "pad_token": SPECIAL[0],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(template or TEMPLATE)
    ends = [ID["<|im_end|>"], ID["<|endoftext|>"]]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return made
