"""The subcommands and their flags. A flag has the name of the Python argument that it sets."""

import re
from argparse import SUPPRESS, Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch_lm_cli.messages import MISTAKE, complain

_UNCALIBRATED_KINDS = ("int8", "int6", "int5", "int4")
_KINDS = (*_UNCALIBRATED_KINDS, "int3")
_MAX_THREADS = 1024


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain("error", f"{message} (see {self.prog} --help)")
        self.exit(MISTAKE)


class _Once(Action):
    """For a flag that carries input, of which a second would silently replace the first."""

    def __call__(self, parser: ArgumentParser, args: Namespace, value: Any, flag: str | None = None) -> None:
        if getattr(args, self.dest) is not None:
            raise ArgumentError(self, "can be given only once")
        setattr(args, self.dest, value)


class _Version(Action):
    def __call__(self, parser: ArgumentParser, args: Namespace, value: Any, flag: str | None = None) -> None:
        from importlib.metadata import version  # It takes longer to import than all of --help.

        print(parser.prog, version("torch_lm_utils"))
        parser.exit()


def parse(argv: Sequence[str] | None) -> Namespace:
    parser = _Parser(prog="torch-lm", description="Run Hugging Face and GGUF models with any LoRA adapter.")
    parser.add_argument("--version", action=_Version, nargs=0, default=SUPPRESS, help="show the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    _text_commands(commands)
    _serve_command(commands)
    _finetune_command(commands)
    _file_commands(commands)
    _extract_and_merge_commands(commands)
    _export_command(commands)
    _weights_commands(commands)
    _diagnostic_commands(commands)
    args, rest = parser.parse_known_args(argv)
    # Before Python 3.12.7, argparse gives up on an optional positional as soon as it meets a flag.
    if args.command == "chat" and args.message is None and rest and not rest[0].startswith("--"):
        args.message = rest.pop(0)
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return args


def _command(
    commands: Any, name: str, summary: str, *groups: Callable[[ArgumentParser], None]
) -> ArgumentParser:
    parser: ArgumentParser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    for group in groups:
        group(parser)
    return parser


def _text_commands(commands: Any) -> None:
    groups = (_model, _running, _adapter, _generation, _drafts, _sliding_session)
    generate = _command(commands, "generate", "Continue a text, with no chat template.", *groups)
    generate.add_argument("prompt", help="the text, or - to read it from stdin")
    chat = _command(commands, "chat", "Hold a conversation, or answer one message.", *groups)
    chat.add_argument("message", nargs="?", help="the message, or - for all of stdin as one")
    chat.add_argument("--system", action=_Once, metavar="TEXT", help="the system prompt")
    about = "a picture for the first message, with SmolVLM; may be repeated"
    chat.add_argument("--image", dest="images", action="append", default=[], metavar="PATH", help=about)


def _serve_command(commands: Any) -> None:
    summary = "Answer OpenAI's clients, with any number of adapters at once."
    serve = _command(commands, "serve", summary, _model, _running, _drafts)
    serve.set_defaults(adapter=None, adapters=[])
    _session(serve.add_argument_group("each request's session").add_argument)
    add = serve.add_argument_group("server").add_argument
    add("--name", help="what clients call the model (default: its hub id, or its folder's or file's name)")
    about = "an adapter, and what clients call it; may be repeated"
    add("--adapter", dest="adapters", action="append", type=_named, metavar="NAME=SOURCE", help=about)
    add("--host", metavar="ADDRESS", help="where to listen (default: 127.0.0.1)")
    add("--port", type=int, metavar="N", help="0 takes any that is free (default: 8000)")
    add(
        "--api-key", action=_Once, metavar="KEY", help="required beyond loopback (default: $TORCH_LM_API_KEY)"
    )
    about = "a site whose pages may call the server, besides localhost's; may be repeated"
    add("--allow-origin", dest="origins", action="append", metavar="ORIGIN", help=about)
    add("--slots", type=int, metavar="N", help="how many replies are generated at once (default: 8)")
    add("--queue", type=int, metavar="N", help="how many more may wait (default: 128)")
    about = "MiB for the caches of the running replies (default: half of what is available)"
    add("--memory-mb", type=int, metavar="N", help=about)
    add("--cache-mb", type=int, metavar="N", help="MiB for the caches of earlier prompts (default: 1024)")


def _finetune_command(commands: Any) -> None:
    finetune = _command(commands, "finetune", "Train a LoRA adapter on examples.", _model, _running, _force)
    finetune.add_argument("data", help="the examples, as JSON Lines or a JSON array")
    finetune.add_argument("out", help="the PEFT folder to write")
    finetune.add_argument("--resume", action="store_true", help="go on with the unfinished run in out")
    add = finetune.add_argument_group("training").add_argument
    add("--epochs", type=int, metavar="N", help="how often each example is seen (default: 3)")
    add("--batch-size", type=int, metavar="N", help="the most examples in a step (default: 8)")
    add("--learning-rate", type=float, metavar="X", help="AdamW's highest (default: 0.001)")
    about = "the share of the examples to score and not train on, or a file of others (default: 0.1)"
    add("--held-out", action=_Once, type=_share_or_file, metavar="X|FILE", help=about)
    add("--max-length", type=int, metavar="N", help="cut each example to N tokens (default: cut none)")
    add("--seed", type=int, default=0, metavar="N", help="the same seed gives the same adapter (default: 0)")
    add = finetune.add_argument_group("adapter").add_argument
    add("--adapter", action=_Once, metavar="SOURCE", help="an adapter to train on (default: a new one)")
    add("--rank", type=int, metavar="N", help="of a new one (default: 16)")
    add("--alpha", type=float, metavar="X", help="it is multiplied by alpha / rank (default: the rank)")
    _module_filters(add)


def _file_commands(commands: Any) -> None:
    inspect = _command(commands, "inspect", "Show what a checkpoint or an adapter holds.", _source, _filters)
    inspect.add_argument("--weight-dir", metavar="FOLDER", help="where a manifest's weights are")
    inspect.add_argument("--all", action="store_true", help="list every row in a terminal too")

    summary = "Write an adapter in another format, or with a lower rank."
    convert = _command(commands, "convert", summary, _source, _filters, _force)
    convert.add_argument("out", help="the folder or file to write")
    convert.add_argument("--format", choices=("peft", "gguf", "litert"), help="default: by out's suffix")
    convert.add_argument("--rank", type=int, metavar="N", help="write the nearest adapter of this rank")
    for parser in (inspect, convert):
        parser.add_argument("--config", metavar="MODEL", help="the base model, for formats that need it")

    summary = "Write a quantised model, with an adapter merged in if one is given."
    quantize = _command(commands, "quantize", summary, _model, _threads, _adapter, _force)
    quantize.add_argument("out", help="the folder to write")
    quantize.add_argument("--quantize", choices=_KINDS, help="default: int8, or as a quantised model is")
    _calibration(quantize)


def _extract_and_merge_commands(commands: Any) -> None:
    summary = "Write the adapter that comes nearest to turning a base model into a fine-tuned one."
    extract = _command(commands, "extract", summary, _threads, _force)
    _source(extract, "tuned")
    _source(extract, "base", flag_prefix="base-")
    extract.add_argument("out", help="the PEFT folder to write")
    extract.add_argument("--rank", type=int, required=True, metavar="N", help="the rank of each update")
    _module_filters(extract.add_argument_group("the modules to compare").add_argument)

    summary = "Write a model with an adapter folded into its weights."
    merge = _command(commands, "merge", summary, _model, _threads, _adapter, _force)
    merge.add_argument("out", help="the folder to write")


def _export_command(commands: Any) -> None:
    summary = "Write a model for a device's runtime, with an adapter built in if one is given."
    export = _command(commands, "export", summary, _model, _threads, _adapter, _force)
    add = export.add_argument
    add("out", help="the folder to write")
    add("--runtime", choices=("litert-lm", "executorch", "onnx"), required=True)
    # The export itself refuses the other widths, and says why.
    add("--quantize", choices=_KINDS, metavar="{int8,int4}", help="default: float32, or as such a model is")
    _calibration(export)
    add(
        "--token-batches",
        action="extend",
        type=_numbers,
        nargs="+",
        metavar="N",
        help="tokens in a run (default: 128,1)",
    )
    add("--cache-length", type=int, metavar="N", help="the most tokens in a sequence (default: 1024)")
    add("--chunks", type=int, metavar="N", help="how many programs to cut the layers into (default: 1)")
    add("--lora-rank", type=int, metavar="N", help="add inputs for any plain adapter up to this rank")


def _weights_commands(commands: Any) -> None:
    weights = _command(commands, "weights", "Store weights once, and share them between models.")
    actions = weights.add_subparsers(dest="action", metavar="ACTION", required=True)

    save = _command(actions, "save", "Write a checkpoint as a manifest and weight files.", _source, _force)
    save.add_argument("path", help="the manifest to write, such as model.weights.json")
    modes = ("separate", "combined", "embedded")
    save.add_argument("--mode", choices=modes, default=modes[0], help="default: %(default)s")
    save.add_argument("--weight-dir", metavar="FOLDER", help="default: weight/ beside the manifest")

    move = _command(actions, "move", "Move a manifest and its weights.", _manifest, _force)
    move.add_argument("new_path", help="the manifest's new path")
    move.add_argument("--new-weight-dir", metavar="FOLDER", help="default: weight/ beside the new path")

    inline = _command(
        actions, "inline", "Write a manifest's tensors to one safetensors file.", _manifest, _force
    )
    inline.add_argument("out", help="the file to write")

    prune = _command(actions, "prune", "Delete the weights that no manifest uses.")
    prune.add_argument("weight_dir", help="the weight folder")

    _command(actions, "verify", "Check that every weight is there and matches its hash.", _manifest)


def _diagnostic_commands(commands: Any) -> None:
    _command(commands, "info", "Show the backend, instruction set and thread count in use.", _threads)

    groups = (_model, _running, _adapter)
    bench = _command(commands, "bench", "Measure speed, beside the limits of this machine.", *groups)
    bench.add_argument("--prompt-tokens", type=int, metavar="N", help="tokens to prefill (default: 512)")
    bench.add_argument("--new-tokens", type=int, metavar="N", help="tokens to decode (default: 64)")
    bench.add_argument("--repeats", type=int, metavar="N", help="runs to take the median of (default: 3)")

    check = _command(
        commands, "check", "Compare with transformers and PEFT, or an export with its original.", *groups
    )
    check.add_argument("--text", action=_Once, help="the text to compare on, or - to read it from stdin")
    check.add_argument("--max-kl", type=float, metavar="X", help="the mean KL that still counts as agreeing")
    check.add_argument("--original", metavar="MODEL", help="default: the one that an export was made from")


def _source(parser: ArgumentParser, name: str = "source", flag_prefix: str = "") -> None:
    parser.add_argument(name, help="a folder, a file, or a hub id such as owner/name or owner/name:Q4_K_M")
    parser.add_argument(f"--{flag_prefix}revision", metavar="NAME", help="a branch, tag or commit on the hub")
    parser.add_argument(f"--{flag_prefix}subfolder", metavar="NAME", help=f"a folder inside the {name}")


def _model(parser: ArgumentParser) -> None:
    _source(parser, "model")
    parser.add_argument("--weight-dir", metavar="FOLDER", help="where a manifest's weights are")


def _manifest(parser: ArgumentParser) -> None:
    parser.add_argument("path", help="a manifest, or a folder that has model.weights.json")
    parser.add_argument("--weight-dir", metavar="FOLDER", help="where its weights are")
    parser.add_argument(
        "--file-ids", action=_Once, metavar="JSON", help="a value_bins file that resolves its file ids"
    )
    parser.add_argument("--allow-outside", action="store_true", help="let it read outside its own folder")


def _force(parser: ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace what is already there")


def _threads(parser: ArgumentParser) -> None:
    parser.add_argument("--threads", type=_thread_count, metavar="N", help="default: as torch chooses")


def _calibration(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--calibration",
        action="append",
        metavar="auto|FILE",
        help="quantise with less error (int3 needs it), on the model's own text or a file's; may be repeated",
    )


def _running(parser: ArgumentParser) -> None:
    parser.add_argument("--quantize", choices=_KINDS, help="quantise the weights while loading")
    _calibration(parser)
    parser.add_argument("--device", help="cpu (the default), cuda or mps")
    parser.add_argument("--backend", choices=("auto", "native", "torch"), help="default: auto")
    _threads(parser)


def _adapter(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("adapter").add_argument
    about = "a LoRA adapter in any format: a folder, a file or a hub id; several are added up"
    add("--adapter", action="append", metavar="SOURCE", help=about)
    add("--adapter-revision", action=_Once, metavar="NAME", help="its branch, tag or commit on the hub")
    add("--adapter-subfolder", action=_Once, metavar="NAME", help="a folder inside it")
    _filters(parser)


def _filters(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("reading an adapter").add_argument
    _module_filters(add)
    add(
        "--lora-scaling",
        action=_Once,
        type=float,
        metavar="X",
        help="alpha / rank, for a file that has no scale",
    )


def _module_filters(add: Callable[..., object]) -> None:
    add("--include", action="append", metavar="REGEX", help="keep the names that match; may be repeated")
    add("--exclude", action="append", metavar="REGEX", help="drop the names that match; may be repeated")
    add("--layers", action="extend", type=_layers, metavar="LIST", help="keep these layers, such as 0-3,7")


def _generation(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("generation (the model's own settings by default)").add_argument
    add(
        "--max-new-tokens", type=int, metavar="N", help="the longest reply; by default a chat runs to its end"
    )
    add("--temperature", type=float, metavar="X", help="0 is greedy")
    add("--top-k", type=int, metavar="N", help="sample from the N likeliest tokens")
    add("--top-p", type=float, metavar="X", help="sample from the likeliest tokens that sum to X")
    add("--min-p", type=float, metavar="X", help="drop tokens under X times the likeliest")
    add("--repetition-penalty", type=float, metavar="X", help="above 1 discourages tokens already seen")
    add("--presence-penalty", type=float, metavar="X", help="taken from the logits of the reply's tokens")
    add("--frequency-penalty", type=float, metavar="X", help="the same, for each time that it has them")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--ignore-eos", action="store_true", help="go on through end-of-text tokens")
    add("--json-schema", action=_Once, metavar="FILE", help="hold the text to the JSON schema in this file")
    add("--regex", action=_Once, help="hold the text to this regular expression")


def _drafts(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("drafts (the same text, sooner)").add_argument
    add(
        "--draft",
        action=_Once,
        metavar="SOURCE",
        help="lookup (the default), false, or a model with the same vocabulary",
    )
    add("--draft-quantize", choices=_UNCALIBRATED_KINDS, help="quantise that model while loading")


def _sliding_session(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("session")
    _session(group.add_argument)
    group.add_argument("--slide", action="store_true", help="past --max-length, forget the oldest tokens")
    about = (
        "with --slide, never forget this many first tokens (default: a chat's system prompt, and at least 4)"
    )
    group.add_argument("--keep-first", type=int, metavar="N", help=about)


def _session(add: Callable[..., object]) -> None:
    add("--max-length", type=int, metavar="N", help="the most tokens to hold")
    add("--token-batch", type=int, metavar="N", help="tokens in each step of a prompt")
    add("--chunks", type=int, metavar="N", help="how many ranges of layers to run")
    _cache_dtype(add)


def _cache_dtype(add: Callable[..., object]) -> None:
    add(
        "--cache-dtype",
        choices=("float16", "bfloat16", "float32", "int8"),
        help="of the KV cache (default: float16 if it suits the model)",
    )


def _thread_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _MAX_THREADS:
        raise ArgumentTypeError(f"expected a number from 1 to {_MAX_THREADS}, not {text!r}")
    return int(text)


def _numbers(text: str) -> list[int]:
    if not re.fullmatch(r"\d{1,9}(,\d{1,9})*,?", text):
        raise ArgumentTypeError(f"expected numbers such as 128,1, not {text!r}")
    return [int(part) for part in text.split(",") if part]


def _share_or_file(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _named(text: str) -> tuple[str, str]:
    name, _, source = text.partition("=")
    if not name or not source:
        raise ArgumentTypeError(f"expected NAME=SOURCE, such as french=my-adapter, not {text!r}")
    return name, source


def _layers(text: str) -> list[int]:
    layers: list[int] = []
    for part in text.split(","):
        ends = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part.strip())
        span = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
        if not span:
            raise ArgumentTypeError(f"expected layer numbers and rising ranges, such as 0-3,7, not {text!r}")
        layers += span
    return layers
