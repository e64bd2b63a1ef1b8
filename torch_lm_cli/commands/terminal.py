"""`torch-lm chat` for a person who is typing. Only a terminal needs this module, and prompt_toolkit."""

import re
import sys

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from torch_lm_cli.commands.conversation import Chat, show_generation
from torch_lm_cli.messages import complain
from torch_lm_utils.lora import load_adapter

_HELP = """\
/clear          forget the conversation
/undo           forget your last message and its reply
/system TEXT    set the system prompt; with no text, show it
/adapter PATH   swap the adapter; with no path, use none
/bye            leave, as does Ctrl-D
Alt-Enter starts a new line, and the up arrow brings back a message. Ctrl-C clears the line or ends the reply.
To send a message that looks like a command, start it with a space."""


def converse(chat: Chat) -> None:
    # The replies may be going to a file. An editor that is given this output itself ignores TERM=dumb.
    with create_app_session(output=create_output(always_prefer_tty=True)):
        _take_turns(chat)


def _take_turns(chat: Chat) -> None:
    """The history of what was typed is kept in memory only."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    editor: PromptSession[str] = PromptSession("> ", prompt_continuation="  ", key_bindings=keys)
    _tell("/help lists the commands. Ctrl-C ends a reply, and Ctrl-D leaves.")
    while True:
        try:
            _obey(chat, editor.prompt().rstrip())
        except EOFError:
            return
        except KeyboardInterrupt:
            continue
        except BrokenPipeError:
            raise
        except (ValueError, OSError) as error:  # The session is as it was.
            complain("error", error)


def _obey(chat: Chat, typed: str) -> None:
    command = re.fullmatch(r"(/[A-Za-z?]+)(?:\s+(.*))?", typed, re.DOTALL)
    match (command[1].lower(), command[2]) if command else None:
        case None:
            if typed:  # Pasted code keeps the indent of its first line.
                show_generation(chat.reply(typed if "\n" in typed else typed.lstrip()))
        case "/help" | "/?", _:
            _tell(_HELP)
        case "/bye" | "/exit" | "/quit", None:
            raise EOFError
        case "/clear", None:
            chat.session.reset()
            _tell("Forgot the conversation.")
        case "/undo", None:
            chat.undo()
            _tell("Forgot your last message and its reply.")
        case "/system", None:
            _tell(chat.options.get("system", "No system prompt has been set."))
        case "/system", text:
            chat.options["system"] = text
            _tell("Set the system prompt.")
        case "/adapter", None:
            chat.session.set_adapter(None)
            _tell("Using no adapter.")
        case "/adapter", str(path):  # A terminal puts quotes round a file that is dropped on it.
            chat.session.set_adapter(load_adapter(path.strip("'\""), config=chat.model.config.fields))
            _tell("Swapped the adapter.")
        case _:
            raise ValueError(f"{typed:.40} is no command. /help lists them, and a space first makes it text.")


def _tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
