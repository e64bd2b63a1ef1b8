"""From a prompt to its last token. Five short files hold the whole way, in this order:

    entry.py      `chat` tokenizes the conversation, and returns a `Request` inside a `Generation`.
    reader.py     Reading that `Generation` runs its scheduler until there is new text.
    scheduler.py  Each round decodes and prefills. A forward pass gives each request its logits.
    request.py    `advance` samples a token from those, and adds it or ends the request.
    output.py     Tokens become the pieces of text that the reader gets.

There is no shared pool of pages. Each request's `sequence` has its tokens (`sequence.log.tokens`) and its own
KV cache. The scheduler runs the tokens that this cache lacks:

    request.prompt_slice()   appends the prompt to the sequence, and gives its next tokens, up to 512
    request.decode_slice()   gives the token that was sampled last
    run_model(slices, ...)   is one forward pass: it extends each cache, and gives each slice's last logits
    request.attempt(...)     times the block, and keeps an exception from the other requests

No other file is needed for a plain request. Each serves one case, behind one call:

    chat/             templates, pictures, sliding windows, and text that was fed before a chat
    rounds/           admission, the size of a step, asyncio, and `Resumable`: errors, Ctrl-C and cancelling
    drafts/           speculative decoding
    session_core.py   locks, and undoing a call that fails
    generation.py     the properties that users read, such as `text` and `tool_calls`

The rest are named after what they add: options, stop strings, logprobs, stats, batches and the prompt cache.
"""
