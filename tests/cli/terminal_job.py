"""`torch-lm`, in which a chat's reply shows any change to its prompt or its model."""

import signal
import sys
import time
import zlib

import torch

from torch_lm_cli import main
from torch_lm_cli.commands.conversation import Chat


def scrambled(ids, logits):
    """Left alone, a tiny random model gives much the same reply to everything."""
    seed = zlib.crc32(repr([ids.tolist(), round(logits[0].item() * 10)]).encode())
    return torch.rand(len(logits), generator=torch.Generator().manual_seed(seed))


def waiting(ids, logits):
    print("waiting", flush=True)
    time.sleep(600)


def waiting_later():
    processors = iter([scrambled] * 3 + [waiting])
    return lambda ids, logits: next(processors)(ids, logits)


OPTIONS = {"regex": "[a-z]{8}", "logits_processor": scrambled}
SPECIAL_MESSAGES = {"wait": {"logits_processor": waiting}, "escape": {"regex": r"\x1b\]0;a\x07\r\u009b"}}
SPECIAL_MESSAGES["wait later"] = {"logits_processor": waiting_later()}


def reply(chat, text, reply=Chat.reply):
    chat.options |= OPTIONS | SPECIAL_MESSAGES.get(text, {})
    return reply(chat, text)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore Ctrl-C.
    Chat.reply = reply
    sys.exit(main())
