"""From a prompt to its last token. Four short files hold the way, in this order:

    entry.py      `chat` makes the prompt's ids, and returns a `Request` inside a `Generation`.
    reader.py     Reading that `Generation` runs its scheduler until there is new text.
    scheduler.py  Each round is one forward pass, for prompts and decoded tokens alike.
    request.py    What a request gives that pass, and `advance`, which samples a token and adds it or ends.

There is no shared pool of pages. Each request's `sequence` has its tokens (`sequence.log.tokens`) and its own
KV cache. What those files call, in a plain request:

    ChatPrompt        renders the chat template and tokenizes it, as transformers' `apply_chat_template` does
    queue.rounds      yields the unfinished requests, under a lock, until the reader has what it waits for
    run_model         one forward pass: it extends each cache, and gives each slice's last logits
    request.attempt   times a block, and keeps an exception in it from the other requests
    request.output    detokenizes. It holds back half a character, or what may begin a stop string

The rest is for other cases:

    chat/             pictures, sliding windows, and text that was fed before a chat
    rounds/           admission, batching, asyncio, and recovery from errors, Ctrl-C and cancelling
    drafts/           speculative decoding
    session_core.py   locks, and undoing a call that fails
    generation.py     the properties that users read, such as `text` and `tool_calls`
"""
