"""The command `finetune`."""

import signal
import sys
from argparse import Namespace

from torch_lm_cli.commands import flags
from torch_lm_cli.commands.files import check_out
from torch_lm_cli.messages import complain
from torch_lm_utils.lora import load_adapter
from torch_lm_utils.lora.saving import PEFT_FOLDER
from torch_lm_utils.runtime.loading import load_model
from torch_lm_utils.training.checkpoints import check_resume
from torch_lm_utils.training.examples import read_examples
from torch_lm_utils.training.new_adapter import portable_adapter

_RECIPE = ("epochs", "batch_size", "learning_rate", "held_out", "max_length", "seed")


def finetune(args: Namespace) -> None:
    shape = flags.given(args, "rank", "alpha", "include", "exclude", "layers")
    if args.adapter and shape:
        raise ValueError(f"--{next(iter(shape))} is for a new adapter, and --adapter has its own.")
    check_resume(args.out, resume=args.resume, overwrite=args.force)
    if not args.resume:
        check_out(args.out, args.force, PEFT_FOLDER)
    examples, options = read_examples(args.data), flags.given(args, *_RECIPE)
    if isinstance(args.held_out, str):
        options["held_out"] = read_examples(args.held_out)

    flags.set_threads(args)
    loading = flags.given(args, *flags.LOADING, "quantize")
    model = load_model(args.model, calibration=flags.calibration(args), **loading)
    if args.adapter:
        adapter = load_adapter(args.adapter, config=model.config.stored_fields).to(model.device)
    else:
        adapter = portable_adapter(model, seed=args.seed, **shape)
    # As an exception, a plain kill saves the run as Ctrl-C does.
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        model.finetune(
            examples, adapter=adapter, out=args.out, resume=args.resume, overwrite=args.force, **options
        )
    except (KeyboardInterrupt, SystemExit):
        complain("tip", "The same command with --resume goes on from here.")
        raise
    finally:
        signal.signal(signal.SIGTERM, handler)
    print(f"Wrote {args.out}.")
