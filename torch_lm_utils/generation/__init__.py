"""From a prompt to its last token.

`Session.chat` and `Session.generate` make a `Request`, and give it to the user inside a `Generation`. Nothing
is computed until that is read. Then each token takes this way:

    Generation._run        generation.py  runs its scheduler until there is new text
    Scheduler.run_until    scheduler.py   chooses the requests of a round
    prefill or decode      steps.py       one pass of the model, which gives logits
    Request.advance        request.py     samples a token, and adds it or ends
    Output.release         output.py      turns tokens into text

A request's `sequence` stands for its tokens (`log`) and its KV cache (`cursor`). The rest can be read later:
`chat.py` turns a conversation into a prompt, and `options.py` checks the other arguments. `drafts/` adds
guesses to a decode step, and `prompt_cache.py` shortens a prefill. Those two never change the text.
"""
