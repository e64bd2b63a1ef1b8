"""Each family's published chat template writes tool calls, and they must read back the same."""

import pytest

from support.structure import TOOLS
from support.tokenizers import add_tokenizer, open_tokenizer
from torch_lm_utils.text.chat.prompts import encode_chat, reply_form
from torch_lm_utils.text.templates.messages import Turn

pytestmark = [pytest.mark.release, pytest.mark.filterwarnings("error::UserWarning")]

# llama.cpp's copies of the templates, each with the token that ends a reply.
ENDS = {
    "Qwen-Qwen2.5-7B-Instruct": "<|im_end|>",
    "Qwen-Qwen3-0.6B": "<|im_end|>",
    "Qwen3.5-4B": "<|im_end|>",
    "LFM2-8B-A1B": "<|im_end|>",
    "LFM2.5-8B-A1B": "<|im_end|>",
    "LFM3": "<|im_end|>",
    "meta-llama-Llama-3.2-3B-Instruct": "<|eot_id|>",
    "mistralai-Mistral-Nemo-Instruct-2407": "</s>",
    "Mistral-Small-3.2-24B-Instruct-2506": "</s>",
    "mistralai-Ministral-3-14B-Reasoning-2512": "</s>",
    "ibm-granite-granite-3.3-2B-Instruct": "<|end_of_text|>",
    "ibm-granite-granite-4.0": "<|end_of_text|>",
    "google-gemma-4-31B-it": "<|tool_response>",
    # These have no place for tools.
    "google-gemma-2-2b-it": "<end_of_turn>",
    "microsoft-Phi-3.5-mini-instruct": "<|end|>",
}
FUNCTION = {"name": "weather", "arguments": {"city": "12 Oslo, é", "days": 2}}


def tokenizer_with(name, folder):
    pytest.importorskip("llama_cpp")
    from benchmarks.gguf_files import llama_cpp_source

    template = (llama_cpp_source() / f"models/templates/{name}.jinja").read_text(encoding="utf-8")
    # LFM2's template does not name its marker, which is then known from the vocabulary.
    added = {"280": {"content": "<|tool_call_start|>", "special": True}} if name.startswith("LFM") else {}
    settings = {"chat_template": template, "eos_token": ENDS[name], "added_tokens_decoder": added}
    return open_tokenizer(add_tokenizer(folder, **settings))


@pytest.mark.parametrize("name", ENDS)
def test_a_call_and_its_result_go_through_the_template(name, tmp_path):
    tokenizer = tokenizer_with(name, tmp_path)
    asked, variables = [{"role": "user", "content": "QUESTION"}], {"tools": TOOLS}
    call = {"id": "abcdefghi", "type": "function", "function": FUNCTION}
    called = {"role": "assistant", "content": "", "tool_calls": [call]}

    def ids(*more):
        return encode_chat(
            tokenizer, [Turn(message, 0) for message in (*asked, *more)], variables, room=10**6
        )

    result = {"role": "tool", "tool_call_id": call["id"], "name": "weather", "content": "RESULT"}
    later = tokenizer.decode(ids(called, result)).partition("QUESTION")[2]
    form = reply_form(tokenizer, ids(), 0, asked[-1], variables, "reply")
    opening = tokenizer.decode(ids()).partition("QUESTION")[2]
    start = next((i for i, (a, b) in enumerate(zip(opening, later, strict=False)) if a != b), len(opening))
    if start < len(opening):  # The prompt opens or closes the reasoning in its own way.
        form, start = (
            reply_form(tokenizer, [], 0, asked[-1], variables, "reply"),
            later.rfind("\n", 0, start) + 1,
        )
    reply, _, rest = later[start:].partition(ENDS[name])
    parts = form.split(reply)
    assert ([each["function"] for each in parts.tool_calls], parts.content) == ([FUNCTION], ""), reply
    assert "RESULT" in rest


def test_gemma_4_has_its_turn_after_a_call_that_came_with_text(tmp_path):
    tokenizer = tokenizer_with("google-gemma-4-31B-it", tmp_path)
    messages = [
        {"role": "user", "content": "QUESTION"},
        {"role": "assistant", "content": "Wait.", "tool_calls": [{"id": "a", "function": FUNCTION}]},
        {"role": "tool", "tool_call_id": "a", "content": "RESULT"},
    ]
    prompt = tokenizer.render_chat(messages, tools=TOOLS)
    assert prompt.endswith("Wait.<turn|>\n<|turn>model\n")
    messages.append({"role": "assistant", "content": "Rain."})
    whole = tokenizer.render_chat(messages, tools=TOOLS, add_generation_prompt=False)
    assert whole == prompt + "Rain.<turn|>\n"
