"""Tiny tokenizers, written into a folder as a Hugging Face checkpoint has them."""

import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from torch_lm_utils.storage.sources.source import Source
from torch_lm_utils.storage.sources.tokenizer_files import read_tokenizer_files
from torch_lm_utils.text.tokenizer import tokenizer as ours

BOS, START, END, IMAGE = "<|begin|>", "<|im_start|>", "<|im_end|>", "<image>"
SPECIAL_TOKENS = ["<|pad|>", BOS, END, START, IMAGE]
"""In the order of their ids, so that 1 begins a text and 2 ends it, as in a default Llama config."""

CHATML = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_MERGES = "Ġ t,h e,Ġt he,i n,Ġ a,e r,o n,r e,a t,Ġ s,e n,o r,i s,Ġ w,l l,Ċ Ċ,Ġ Ġ,Ã ©,ð Ł".split(",")  # noqa: SIM905
_BYTES = pre_tokenizers.ByteLevel.alphabet()


def add_tokenizer(folder, *, chat_template=CHATML, add_bos=True, alphabet=_BYTES, merges=_MERGES, **config):
    """Write a byte-level tokenizer of 280 ids into `folder`. `config` goes into tokenizer_config.json."""
    merges = [tuple(pair.split()) for pair in merges]
    entries = SPECIAL_TOKENS + sorted(alphabet) + [a + b for a, b in merges]
    tokenizer = Tokenizer(models.BPE({entry: i for i, entry in enumerate(entries)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    if add_bos:
        tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 1)])
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": END}
    return _write(folder, tokenizer, defaults | {"chat_template": chat_template} | config)


def add_sentencepiece_tokenizer(folder, **config):
    """Write a tokenizer in Llama 2's style: byte fallback, and a leading space that decoding strips."""
    special = ["<unk>", "<s>", "</s>"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("▁", "▁"), ("a", "t")]
    entries = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theasé", *(a + b for a, b in merges)]
    vocabulary = {entry: i for i, entry in enumerate(entries)}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    )
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    defaults = {
        "tokenizer_class": "LlamaTokenizer",
        "unk_token": "<unk>",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    return _write(folder, tokenizer, defaults | config)


def open_tokenizer(folder, **options):
    """Our tokenizer over the files in `folder`, with no model."""
    return ours.Tokenizer(read_tokenizer_files(Source(folder)), **options)


def _write(folder, tokenizer, config):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
