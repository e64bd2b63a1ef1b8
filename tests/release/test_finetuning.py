"""Training real models, and examples under each family's published chat template."""

import json
import random
import re

import peft
import pytest
import torch
import transformers

import torch_lm_utils as tlu
from benchmarks.checkpoints import SMALL, checkpoint
from support.chats import turn
from support.examples import chat, chatml_pairs, orders, reference_loss
from support.parity import scripted
from support.structure import TOOLS
from support.tiny import save_tiny, tiny_model
from support.tokenizers import add_tokenizer
from torch_lm_cli import main
from torch_lm_utils.training.encoding import Encoder
from torch_lm_utils.training.examples import read_examples

pytestmark = pytest.mark.release

# llama.cpp's copies of the templates, each with the tokens that end a reply.
ENDS = {
    "Qwen-Qwen2.5-7B-Instruct": ["<|im_end|>"],
    "Qwen-Qwen3-0.6B": ["<|im_end|>"],
    "Qwen3.5-4B": ["<|im_end|>"],
    "LFM2.5-8B-A1B": ["<|im_end|>"],
    "LFM3": ["<|im_end|>"],
    "meta-llama-Llama-3.2-3B-Instruct": ["<|eot_id|>"],
    "mistralai-Mistral-Nemo-Instruct-2407": ["</s>"],
    "mistralai-Ministral-3-14B-Reasoning-2512": ["</s>"],
    "ibm-granite-granite-3.3-2B-Instruct": ["<|end_of_text|>"],
    "google-gemma-4-31B-it": ["<turn|>", "<|tool_response>"],
    "HuggingFaceTB-SmolLM3-3B": ["<|im_end|>"],
    "microsoft-Phi-3.5-mini-instruct": ["<|end|>"],
    "google-gemma-2-2b-it": ["<end_of_turn>"],
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ["<\uff5cend▁of▁sentence\uff5c>"],
}
THINKING = {"enable_thinking": True}
REASONERS = {
    "Qwen-Qwen3-0.6B": {},
    "Qwen3.5-4B": {},
    "LFM2.5-8B-A1B": {},
    "LFM3": {},
    "mistralai-Ministral-3-14B-Reasoning-2512": {},
    "google-gemma-4-31B-it": THINKING,
    "HuggingFaceTB-SmolLM3-3B": THINKING,
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": {},
}


def right_replies(model, adapter, examples):
    pairs = (example["messages"] for example in examples)
    options = {"adapter": adapter, "temperature": 0, "max_new_tokens": 40}
    return sum(model.chat([question], **options).text == reply["content"] for question, reply in pairs)


@pytest.mark.hub
def test_the_defaults_teach_a_format_to_a_gguf_model_as_peft_does(tmp_path, capsys):
    pytest.importorskip("llama_cpp")
    from benchmarks.gguf_files import gguf_file

    examples, folder = orders(180), checkpoint(SMALL)
    source, data, out = gguf_file(folder, "Q8_0"), tmp_path / "data.jsonl", tmp_path / "out"
    data.write_text("".join(json.dumps(example) + "\n" for example in examples[:160]))
    assert main(["finetune", str(source), str(data), str(out)]) == 0
    printed = capsys.readouterr().out
    right = right_replies(tlu.load_model(source), tlu.load_adapter(out), examples[160:])
    losses = list(map(float, re.findall(r"held-out loss (\S+)", printed)))
    expected = peft_losses(folder, examples[:160])
    print(f"{printed}PEFT's held-out losses: {expected}\n{right} of 20 are right.")
    assert right >= 17
    assert losses == pytest.approx(expected, rel=0.02, abs=0.02)


def peft_losses(folder, examples):
    """The held-out losses of a plain PEFT loop in float32, with the defaults' split, order and schedule."""
    shuffler, pairs = (
        random.Random(0),
        chatml_pairs(transformers.AutoTokenizer.from_pretrained(folder), examples),
    )
    shuffler.shuffle(pairs)
    held_out, training = pairs[:16], pairs[16:]
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 1e-3, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 6, (54 - step) / 49)
    )
    held_out_loss = torch.no_grad(lambda: round(reference_loss(model, held_out).item(), 4))
    losses = [held_out_loss()]
    for _ in range(3):
        order = shuffler.sample(training, len(training))
        for start in range(0, len(order), 8):
            reference_loss(model, order[start : start + 8]).backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        losses.append(held_out_loss())
    return losses


@pytest.mark.hub
def test_a_base_model_learns_to_end_its_turn(tmp_path):
    """Its <|im_end|> is not its EOS, and has the same row as twelve other tokens."""
    tlu.load_model("HuggingFaceTB/SmolLM2-135M", quantize="int8").save(tmp_path)
    template = json.loads((checkpoint(SMALL) / "tokenizer_config.json").read_text())["chat_template"]
    (tmp_path / "chat_template.jinja").write_text(template)
    model, examples = tlu.load_model(tmp_path), orders(42)
    adapter = model.finetune(examples[:32], batch_size=4, held_out=0)
    assert adapter["model.embed_tokens"].token_ids == (2,)
    assert right_replies(model, adapter, examples[32:]) >= 8


@pytest.mark.parametrize("name", ENDS)
def test_chat_gives_each_prompt_and_reads_each_target_back_as_its_message(name, tmp_path):
    pytest.importorskip("llama_cpp")
    from benchmarks.gguf_files import llama_cpp_source

    template = (llama_cpp_source() / f"models/templates/{name}.jinja").read_text(encoding="utf-8")
    ends = [end for end in ENDS[name] if end != "<|im_end|>"]
    added = {str(280 + i): {"content": end, "special": True} for i, end in enumerate(ends)}
    folder = save_tiny(
        tiny_model(vocab_size=290, num_hidden_layers=1, max_position_embeddings=9999), tmp_path
    )
    add_tokenizer(folder, chat_template=template, eos_token=ENDS[name][0], added_tokens_decoder=added)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 280, 281]}))
    model = tlu.load_model(folder)

    examples = [chat("Hi", "Yes", "And?", "No", system="Be brief.")]
    if name in REASONERS:
        thought = turn("assistant", "Yes") | {"reasoning_content": "Hm"}
        examples.append(chat("Hi", thought, "And?", thought, "So?", "No", template_kwargs=REASONERS[name]))
    call = {"id": "abcdefghi", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    result = turn("tool", "Rain") | {"tool_call_id": call["id"]}
    examples.append(chat("Hi", {"role": "assistant", "tool_calls": [call]}, result, "Wet", tools=TOOLS))

    for example in read_examples(examples):
        (sequences,) = Encoder(model._engine.bind(None), None).encode([example])
        for index, (prompt, reply) in zip(example.replies, replies_in(sequences), strict=True):
            session, message = model.session(), example.messages[index]
            options = {"template_kwargs": example.variables, "logits_processor": scripted(reply)}
            generation = session.chat(example.messages[:index], draft=False, **options)
            calls = [call["function"] for call in message.get("tool_calls", [])]
            assert [call["function"] for call in generation.tool_calls] == calls
            assert (generation.content, generation.reasoning) == (
                message["content"],
                message.get("reasoning_content"),
            )
            assert list(session.tokens) in (prompt + reply, prompt + reply[:-1])
            assert model.tokenizer.decode(reply[-1:]) in ENDS[name]


def replies_in(sequences):
    """Each run of targets, after all the ids before it."""
    for ids, targets in sequences:
        starts = [position for position in targets if position - 1 not in targets]
        stops = [position + 1 for position in targets if position + 1 not in targets]
        yield from ((ids[:start], ids[start:stop]) for start, stop in zip(starts, stops, strict=True))
