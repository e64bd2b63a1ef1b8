"""From a prompt to its last token. Read it in this order:

1. `chat.py` turns a conversation into a prompt, and `options.py` checks the other arguments.
2. `request.py` is that prompt and its progress. `output.py` turns its tokens into text.
3. `generation.py` is what the user holds. Reading it runs the scheduler.
4. `scheduler.py` chooses the requests of each round, and `steps.py` prefills or decodes them.

`drafts/` adds guesses to a decode step, and `prompt_cache.py` shortens a prefill. Neither changes the text.
"""
