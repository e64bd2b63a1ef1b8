"""The subcommands and their flags, as tables. A flag has the name of the Python argument that it sets.

A key is an argument as a usage line shows it: `model`, `--force`, `--seed N` or `--mode {a,b}`. With `...` it
may be repeated, and with `!` it must not be. Its value is its help, or keywords for `add_argument`. A key
that ends in a colon is a heading in the help, and has a table of its own.
"""

import re
from argparse import SUPPRESS, Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from typing import Any, NoReturn

from torch_lm_cli.messages import MISTAKE, complain

Table = dict[str, Any]

_MAX_THREADS = 1024
_WIDTHS = "{int8,int6,int5,int4,int3}"


def _source(name: str, flag_prefix: str = "") -> Table:
    return {
        name: "a folder, a file, or a hub id such as owner/name or owner/name:Q4_K_M",
        f"--{flag_prefix}revision NAME": "a branch, tag or commit on the hub",
        f"--{flag_prefix}subfolder NAME": f"a folder inside the {name}",
    }


_FORCE = {"--force": "replace what is already there"}
_THREADS = {"--threads THREADS": "default: as torch chooses"}
_WEIGHT_DIR = {"--weight-dir FOLDER": "where a manifest's weights are"}
_CONFIG = {"--config MODEL": "the base model, for formats that need it"}
_CALIBRATION = {"--calibration auto|FILE...": "quantise with less error, on the model's own text or a file's"}
_CACHE = {"--cache-dtype {float16,bfloat16,float32,int8}": "of the KV cache (default: float16 if it suits)"}
_MANIFEST = {
    "path": "a manifest, or a folder that has model.weights.json",
    "--weight-dir FOLDER": "where its weights are",
    "--file-ids JSON!": "a value_bins file that resolves its file ids",
    "--allow-outside": "let it read outside its own folder",
}
_MODEL = _source("model") | _WEIGHT_DIR | _THREADS
_RUNNING_MODEL = _MODEL | {
    f"--quantize {_WIDTHS}": "quantise the weights while loading; int3 needs --calibration",
    **_CALIBRATION,
    "--device DEVICE": "cpu (the default), cuda or mps",
    "--backend {auto,native,torch}": "default: auto",
}
_MODULES = {
    "--include REGEX...": "keep the names that match",
    "--exclude REGEX...": "drop the names that match",
    "--layers LIST...": {"help": "keep these layers, such as 0-3,7", "action": "extend"},
}
_FILTERS = {"reading an adapter:": _MODULES | {"--lora-scaling X!": "alpha / rank, if the file has no scale"}}
_ADAPTER = {
    "adapter:": {
        "--adapter SOURCE...": "a LoRA adapter in any format: a folder, a file or a hub id; several add up",
        "--adapter-revision NAME!": "its branch, tag or commit on the hub",
        "--adapter-subfolder NAME!": "a folder inside it",
    },
    **_FILTERS,
}
_MODEL_TO_FOLDER = _MODEL | _ADAPTER | {"out": "the folder to write"} | _FORCE
_DRAFTS = {
    "drafts (the same text, sooner):": {
        "--draft SOURCE!": "lookup (the default), false, or a model with the same vocabulary",
        "--draft-quantize {int8,int6,int5,int4}": "quantise that model while loading",
    }
}
_SESSION = {
    "--max-length N": "the most tokens to hold",
    "--token-batch N": "tokens in each step of a prompt",
    "--chunks N": "how many ranges of layers to run",
    **_CACHE,
}
_SLIDING = {
    "--slide": "past --max-length, forget the oldest tokens",
    "--keep-first N": "with --slide, first tokens to keep (default: a chat's system prompt, and at least 4)",
}
_SAMPLING = {
    "--max-new-tokens N": "the longest reply; by default a chat runs to its end",
    "--temperature X": "0 is greedy",
    "--top-k N": "sample from the N likeliest tokens",
    "--top-p X": "sample from the likeliest tokens that sum to X",
    "--min-p X": "drop tokens under X times the likeliest",
    "--repetition-penalty X": "above 1 discourages tokens already seen",
    "--presence-penalty X": "taken from the logits of the reply's tokens",
    "--frequency-penalty X": "the same, for each time that it has them",
    "--seed N": "makes sampling repeatable",
    "--stop TEXT...": "end before this text",
    "--ignore-eos": "go on through end-of-text tokens",
    "--json-schema FILE!": "hold the text to the JSON schema in this file",
    "--regex REGEX!": "hold the text to this regular expression",
}
_TEXT = _RUNNING_MODEL | _ADAPTER | {"generation (the model's own settings by default):": _SAMPLING}
_TEXT |= _DRAFTS | {"session:": _SESSION | _SLIDING}

_GENERATE = _TEXT | {"prompt": "the text, or - to read it from stdin"}
_CHAT = _TEXT | {
    "message": {"help": "the message, or - for all of stdin as one", "nargs": "?"},
    "--system TEXT!": "the system prompt",
    "--image PATH...": {"help": "a picture for the first message, with SmolVLM", "default": []},
}
_SERVE = _RUNNING_MODEL | {
    **_DRAFTS,
    "each request's session:": _SESSION,
    "server:": {
        "--name NAME": "what clients call the model (default: its hub id, or its folder's or file's name)",
        "--adapter NAME=SOURCE...": {"help": "an adapter, and what clients call it", "dest": "adapters"},
        "--host ADDRESS": "where to listen (default: 127.0.0.1)",
        "--port N": "0 takes any that is free (default: 8000)",
        "--api-key KEY!": "required beyond loopback (default: $TORCH_LM_API_KEY)",
        "--allow-origin ORIGIN...": "a site whose pages may call the server, besides localhost's",
        "--slots N": "how many replies are generated at once (default: 8)",
        "--queue N": "how many more may wait (default: 128)",
        "--memory-mb N": "MiB for the caches of the running replies (default: half of what is available)",
        "--cache-mb N": "MiB for the caches of earlier prompts (default: 1024)",
    },
}
_FINETUNE = _RUNNING_MODEL | {
    "data": "the examples, as JSON Lines or a JSON array",
    "out": "the PEFT folder to write",
    **_FORCE,
    "--resume": "go on with the unfinished run in out",
    "training:": {
        "--epochs N": "how often each example is seen (default: 3)",
        "--batch-size N": "the most examples in a step (default: 8)",
        "--learning-rate X": "AdamW's highest (default: 0.001)",
        "--held-out X|FILE!": "the share of examples that is only scored, or a file of them (default: 0.1)",
        "--max-length N": "cut each example to N tokens (default: cut none)",
        "--seed N": {"help": "the same seed gives the same adapter (default: 0)", "default": 0},
    },
    "adapter:": {
        "--adapter SOURCE!": "an adapter to train on (default: a new one)",
        "--rank N": "of a new one (default: 16)",
        "--alpha X": "it is multiplied by alpha / rank (default: the rank)",
        **_MODULES,
    },
}
_INSPECT = (
    _source("source") | _FILTERS | _CONFIG | _WEIGHT_DIR | {"--all": "list every row in a terminal too"}
)
_CONVERT = _source("source") | {
    "out": "the folder or file to write",
    "--format {peft,gguf,litert}": "default: by out's suffix",
    "--rank N": "write the nearest adapter of this rank",
    **(_CONFIG | _FILTERS | _FORCE),
}
_QUANTIZE = _MODEL_TO_FOLDER | {
    f"--quantize {_WIDTHS}": "default: int8, or as a quantised model is; int3 needs --calibration",
    **_CALIBRATION,
}
_EXTRACT = _source("tuned") | {
    **_source("base", flag_prefix="base-"),
    "out": "the PEFT folder to write",
    "--rank N": {"help": "the rank of each update", "required": True},
    "the modules to compare:": _MODULES,
    **(_THREADS | _FORCE),
}
_EXPORT = _MODEL_TO_FOLDER | {
    "--runtime {litert-lm,executorch,onnx}": {"required": True},
    # The export itself refuses the other widths, and says why.
    f"--quantize {_WIDTHS}": {"help": "default: float32, or as such a model is", "metavar": "{int8,int4}"},
    **_CALIBRATION,
    "--token-batches N,N...": {"help": "tokens in a run (default: 128,1)", "action": "extend", "nargs": "+"},
    "--cache-length N": "the most tokens in a sequence (default: 1024)",
    "--chunks N": "how many programs to cut the layers into (default: 1)",
    "--lora-rank N": "add inputs for any plain adapter up to this rank",
}
_BENCH = _RUNNING_MODEL | {
    **_ADAPTER,
    "--prompt-tokens N": "tokens to prefill (default: 512)",
    "--new-tokens N": "tokens to decode (default: 64)",
    "--repeats N": "runs to take the median of (default: 3)",
}
_CHECK = _RUNNING_MODEL | {
    **_ADAPTER,
    **_CACHE,
    "--text TEXT!": "the text to compare on, or - to read it from stdin",
    "--max-kl X": "the mean KL that still counts as agreeing",
    "--original MODEL": "default: the one that an export was made from",
}
_SAVE = _source("source") | {
    "path": "the manifest to write, such as model.weights.json",
    "--mode {separate,combined,embedded}": "default: separate",
    "--weight-dir FOLDER": "default: weight/ beside the manifest",
}
_MOVE = _MANIFEST | {
    "new_path": "the manifest's new path",
    "--new-weight-dir FOLDER": "default: weight/ beside the new path",
}
_INLINE = _MANIFEST | {"out": "the file to write"}

_COMMANDS = {
    "generate": ("Continue a text, with no chat template.", _GENERATE),
    "chat": ("Hold a conversation, or answer one message.", _CHAT),
    "serve": ("Answer OpenAI's clients, with any number of adapters at once.", _SERVE),
    "finetune": ("Train a LoRA adapter on examples.", _FINETUNE),
    "inspect": ("Show what a checkpoint or an adapter holds.", _INSPECT),
    "convert": ("Write an adapter in another format, or with a lower rank.", _CONVERT),
    "quantize": ("Write a quantised model, with an adapter merged in if one is given.", _QUANTIZE),
    "extract": ("Write the adapter that comes nearest to turning a base model into a tuned one.", _EXTRACT),
    "merge": ("Write a model with an adapter folded into its weights.", _MODEL_TO_FOLDER),
    "export": ("Write a model for a device's runtime, with an adapter built in if one is given.", _EXPORT),
    "weights": ("Store weights once, and share them between models.", {}),
    "info": ("Show the backend, instruction set and thread count in use.", _THREADS),
    "bench": ("Measure speed, beside the limits of this machine.", _BENCH),
    "check": ("Compare with transformers and PEFT, or an export with its original.", _CHECK),
}
_WEIGHTS_ACTIONS = {
    "save": ("Write a checkpoint as a manifest and weight files.", _SAVE | _FORCE),
    "move": ("Move a manifest and its weights.", _MOVE | _FORCE),
    "inline": ("Write a manifest's tensors to one safetensors file.", _INLINE | _FORCE),
    "prune": ("Delete the weights that no manifest uses.", {"weight_dir": "the weight folder"}),
    "verify": ("Check that every weight is there and matches its hash.", _MANIFEST),
}


def parse(argv: Sequence[str] | None) -> Namespace:
    parser = _Parser(prog="torch-lm", description="Run Hugging Face and GGUF models with any LoRA adapter.")
    parser.add_argument("--version", action=_Version, nargs=0, default=SUPPRESS, help="show the version")
    commands = _add_commands(parser, "command", _COMMANDS)
    _add_commands(commands["weights"], "action", _WEIGHTS_ACTIONS)
    commands["serve"].set_defaults(adapter=None, adapters=[])
    args, rest = parser.parse_known_args(argv)
    # Before Python 3.12.7, argparse gives up on an optional positional as soon as it meets a flag.
    if args.command == "chat" and args.message is None and rest and not rest[0].startswith("--"):
        args.message = rest.pop(0)
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return args


def _add_commands(parser: ArgumentParser, dest: str, table: Table) -> dict[str, ArgumentParser]:
    commands = parser.add_subparsers(dest=dest, metavar=dest.upper(), required=True)
    for name, (summary, arguments) in table.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        _add_arguments(command, arguments)
    return commands.choices


def _add_arguments(parser: Any, table: Table) -> None:
    for key, value in table.items():
        if key.endswith(":"):
            _add_arguments(parser.add_argument_group(key.removesuffix(":")), value)
            continue
        name, _, usage = key.partition(" ")
        options = _options(usage) if name.startswith("--") else {}
        options |= {"help": value} if isinstance(value, str) else value
        if usage.endswith("..."):
            options["help"] += "; may be repeated"
        parser.add_argument(name, **options)


def _options(usage: str) -> dict[str, Any]:
    """The keywords of `add_argument` for a flag that is followed by `usage`."""
    if not usage:
        return {"action": "store_true"}
    if usage.startswith("{"):
        return {"choices": usage.strip("{}").split(",")}
    metavar = usage.rstrip(".!")
    action = {"": "store", "...": "append", "!": _Once}[usage.removeprefix(metavar)]
    return {"metavar": metavar, "type": _TYPES.get(metavar), "action": action}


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


# What reads each kind of value. Any other is text.
_TYPES: Table = {
    "N": int,
    "X": float,
    "N,N": _numbers,
    "LIST": _layers,
    "THREADS": _thread_count,
    "X|FILE": _share_or_file,
    "NAME=SOURCE": _named,
}
