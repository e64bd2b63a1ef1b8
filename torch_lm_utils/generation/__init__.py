"""From a prompt to its last token.

`Session.chat` and `Session.generate` (runtime/session.py) make a `Request` of a prompt, and return it inside
a `Generation`. Nothing is computed until that is read. Then each token takes this way:

    Generation._run        generation.py  runs its scheduler until there is new text
    Scheduler.run_until    scheduler.py   chooses the requests of a round
    prefill or decode      steps.py       one pass of the model, which gives logits
    Request.advance        request.py     samples a token, and adds it or ends
    Output.release         output.py      turns tokens into text

There is no shared pool of pages. A request's `sequence` has its tokens (`log`) and its own KV cache, which
holds the first `cursor.position` of them. These calls on it (sequence/stepping.py and sequence.py) can be
taken on trust:

    next_slice     gives the tokens that the cache lacks
    run_model       runs the model on such slices, which writes their keys and values
    rewind, seek   cut the cache back, which an ordinary request never needs

`Backend.exact_tokens` is the most tokens that can share a step with no change to any one's result.

On a first reading, skip the locks, guesses (drafts/), `repair` (errors and Ctrl-C) and `is_up_to_date` (a
session that was edited in mid-reply). chat.py makes a chat's prompt, and options.py checks the options.
"""
