"""The commands that write files: `convert`, `extract`, `merge`, `quantize`, `export` and `weights`."""

from argparse import Namespace
from pathlib import Path

from torch_lm_cli.commands import flags
from torch_lm_cli.messages import complain
from torch_lm_utils import external
from torch_lm_utils.display import format_bytes
from torch_lm_utils.external.saving import save_checkpoint
from torch_lm_utils.lora import extract_adapter, load_adapter
from torch_lm_utils.lora.saving import PEFT_FOLDER
from torch_lm_utils.runtime.exporting import EXPORT_FOLDER
from torch_lm_utils.runtime.saving import MODEL_FOLDER
from torch_lm_utils.storage.overwriting import FolderKind, Target
from torch_lm_utils.storage.sources.source import Source

_FORMATS = {".gguf": "gguf", ".tflite": "litert"}


def convert(args: Namespace) -> None:
    format = args.format or _FORMATS.get(Path(args.out).suffix.lower(), "peft")
    check_out(args.out, args.force, PEFT_FOLDER if format == "peft" else None)
    adapter = load_adapter(args.source, **flags.given(args, *flags.SOURCE, *flags.FILTERS, "config"))
    if args.rank is not None:
        adapter = adapter.truncated(args.rank)
    adapter.save(args.out, format, args.config, overwrite=args.force)
    print(f"Wrote {len(adapter):,} modules to {args.out} as {format}.")
    if kept := adapter._summary().facts.get("kept"):
        print(f"Of each update's squared norm, rank {args.rank} keeps {kept}.")


def extract(args: Namespace) -> None:
    check_out(args.out, args.force, PEFT_FOLDER)
    flags.set_threads(args)
    tuned = Source(args.tuned, **flags.given(args, *flags.SOURCE))
    base = Source(args.base, revision=args.base_revision, subfolder=args.base_subfolder)
    adapter = extract_adapter(tuned, base, **flags.given(args, "rank", "include", "exclude", "layers"))
    adapter.save(args.out, overwrite=args.force)
    print(adapter._summary().text(max_rows=None))
    print(f"Wrote {len(adapter):,} modules to {args.out}.")


def merge(args: Namespace) -> None:
    check_out(args.out, args.force, MODEL_FOLDER)
    model, adapter = flags.load(args)
    adapter = adapter or model._engine.adapter
    if adapter is None:
        raise ValueError(f"merge needs an --adapter, since {args.model} has none in its folder.")
    merged = model.merged(adapter)
    merged.save(args.out, overwrite=args.force)
    print(f"Wrote {args.out} as {' + '.join(merged._engine.weights.formats())}.")


def quantize(args: Namespace) -> None:
    check_out(args.out, args.force, MODEL_FOLDER)
    calibration = flags.calibration(args)
    model, adapter = flags.load(args)
    adapter = adapter or model._engine.adapter
    kind, was_quantized = args.quantize or "int8", model._engine.weights.is_quantized
    if adapter is not None:
        model = model.merged(adapter, quantize=kind, calibration=calibration)
    elif args.quantize or calibration or not was_quantized:
        model, _ = flags.load(args, quantize=kind, calibration=calibration)
    model.save(args.out, overwrite=args.force)
    formats = " + ".join(model._engine.weights.formats()) if was_quantized else kind
    print(f"Wrote {args.out} as {'calibrated ' if calibration else ''}{formats}.")
    if kind == "int4" and not (calibration or was_quantized):
        complain("tip", "--calibration auto takes a few minutes, and cuts int4's error to about a quarter.")


def export(args: Namespace) -> None:
    check_out(args.out, args.force, EXPORT_FOLDER)
    options = flags.given(args, "runtime", "quantize", "cache_length", "chunks", "lora_rank")
    if args.token_batches:
        options["token_batches"] = [size for sizes in args.token_batches for size in sizes]
    calibration = flags.calibration(args)
    model, adapter = flags.load(args)
    model.export(args.out, calibration=calibration, adapter=adapter, overwrite=args.force, **options)
    print(f"Wrote {args.out} for {args.runtime}.")


def weights(args: Namespace) -> None:
    options = flags.given(args, "mode", "weight_dir", "new_weight_dir", "file_ids", "allow_outside")
    match args.action:
        case "save":
            check_out(args.path, args.force)
            source = Source(args.source, **flags.given(args, *flags.SOURCE))
            print(save_checkpoint(source, args.path, overwrite=args.force, **options))
        case "move":
            print(external.move(args.path, args.new_path, overwrite=args.force, **options))
        case "inline":
            check_out(args.out, args.force)
            external.inline(args.path, args.out, overwrite=args.force, **options)
            print(f"Wrote {args.out}.")
        case "prune":
            print(f"Freed {format_bytes(external.prune(args.weight_dir))}.")
        case "verify":
            print(f"Every weight is there, and {external.verify(args.path, **options):,} hashes match.")


def check_out(out: str, force: bool, kind: FolderKind | None = None) -> None:
    """Before any long work. Unlike a save in Python, a command does not replace even our own earlier save."""
    if kind is None:
        Target(out, force).check_file(lambda _: False)
    else:
        Target(out, force).check_folder(kind._replace(ours=lambda _: ()))
