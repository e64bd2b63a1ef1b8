import copy

import pytest
import torch
import transformers

import torch_lm_utils as tlu
from support.adapters import peft_adapter, save_torchtune
from support.pictures import asking, noise, save_tiny_vlm
from torch_lm_cli.arguments import parse

GREEDY = ("--temperature", 0, "--max-new-tokens", 8)


@pytest.fixture(scope="module")
def tokenizer(saved):
    return transformers.AutoTokenizer.from_pretrained(saved.model)


def continuation(oracle, tokenizer, ids):
    tokens = oracle.generate(input_ids=torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0, len(ids) :]
    return tokenizer.decode([token for token in tokens.tolist() if token != tokenizer.eos_token_id])


def answer(oracle, tokenizer, messages):
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    return continuation(oracle, tokenizer, ids)


@pytest.mark.parametrize("flags", [(), ("--backend", "torch"), ("--chunks", 2, "--token-batch", 3)])
def test_generate_puts_text_on_stdout_and_speed_on_stderr(run, saved, tokenizer, flags):
    out, err = run("generate", saved.model, "the café", *GREEDY, *flags)
    assert out == continuation(saved.base, tokenizer, tokenizer.encode("the café")) + "\n"
    assert "tokens/s" in err


def test_a_dash_reads_the_prompt_from_stdin(run, saved, tokenizer):
    out, _ = run("generate", saved.model, "-", *GREEDY, stdin="one\ntwo\n")
    assert out == continuation(saved.base, tokenizer, tokenizer.encode("one\ntwo\n")) + "\n"


def test_stdin_is_read_as_windows_saves_it(run, saved, tokenizer):
    piped = "\ufeffcafé\r\ntwo\r\n"
    out, err = run("generate", saved.model, "-", *GREEDY, stdin=piped)
    ids = tokenizer.encode("café\ntwo\n")
    assert out == continuation(saved.base, tokenizer, ids) + "\n" and f"[{len(ids)} prompt tokens" in err
    windows, unix = (run("chat", saved.model, *GREEDY, stdin=text).out for text in (piped, "café\ntwo\n"))
    assert windows == unix


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_input_that_is_not_utf8_is_refused_by_name(run, saved, tmp_path, encoding):
    (file := tmp_path / "notes.txt").write_text("café\n", encoding)
    for command, *rest in (["generate", "-"], ["chat"], ["chat", "-"]):
        assert "stdin is not UTF-8" in run(command, saved.model, *rest, stdin=file.read_bytes(), status=2).err
    flags = ("--quantize", "int4", "--calibration", file, "--calibration", saved.model / "config.json")
    assert "notes.txt is not UTF-8" in run("generate", saved.model, "a", *flags, status=2).err


def test_repeated_adapters_add_up(run, saved, tokenizer, tmp_path):
    other = peft_adapter(saved.base, tmp_path, seed=1, strength=0.15)
    both, second = (copy.deepcopy(model).merge_and_unload() for model in (saved.adapted, other))
    for total, tuned, base in zip(*(m.parameters() for m in (both, second, saved.base)), strict=True):
        total.data += tuned - base
    out, _ = run("generate", saved.model, "the", "--adapter", saved.adapter, "--adapter", tmp_path, *GREEDY)
    assert out == continuation(both, tokenizer, tokenizer.encode("the")) + "\n"
    assert out not in [
        continuation(m, tokenizer, tokenizer.encode("the")) + "\n" for m in (saved.adapted, other)
    ]
    assert "on its own" in run("check", saved.model, "--adapter", "a", "--adapter", "b", status=2).err


def test_repeated_lists_are_joined():
    flags = ["--layers", "0-1", "--layers", "5", "--token-batches", "64,8", "--token-batches", "1"]
    args = parse(["export", "model", "out", "--runtime", "onnx", *flags])
    assert (args.layers, args.token_batches) == ([0, 1, 5], [[64, 8], [1]])


@pytest.mark.parametrize(
    "flag", ["--system", "--regex", "--json-schema", "--adapter-subfolder", "--lora-scaling"]
)
def test_a_flag_that_would_lose_input_cannot_be_repeated(run, saved, flag):
    assert f"{flag}: can be given only once" in run("chat", saved.model, flag, 1, flag, 2, status=2).err


def test_a_schema_file_or_a_regex_holds_the_text(run, saved, tmp_path):
    (tmp_path / "schema.json").write_text('{"enum": [[1, 2]]}')
    assert run("chat", saved.model, "hi", "--json-schema", tmp_path / "schema.json").out == "[1, 2]\n"
    assert run("generate", saved.model, "the", "--regex", "a{3}", "--presence-penalty", 1).out == "aaa\n"


def test_an_adapter_is_applied(run, saved, tokenizer):
    out, _ = run("generate", saved.model, "the", "--adapter", saved.adapter, *GREEDY)
    assert out == continuation(saved.adapted, tokenizer, tokenizer.encode("the")) + "\n"
    assert out != run("generate", saved.model, "the", *GREEDY).out


def test_an_adapter_that_needs_a_config_gets_the_models(run, saved, tokenizer, tmp_path):
    save_torchtune(saved.adapted, file := tmp_path / "adapter_model.pt")
    settings = saved.adapted.peft_config["default"]
    flags = ("--adapter", file, "--lora-scaling", settings.lora_alpha / settings.r)
    out, _ = run("generate", saved.model, "the", *flags, *GREEDY)
    assert out == continuation(saved.adapted, tokenizer, tokenizer.encode("the")) + "\n"


def test_flags_do_what_their_python_arguments_do(run, saved):
    model = tlu.load_model(saved.model, quantize="int4")
    adapter = tlu.load_adapter(saved.adapter, include=["q_proj", "mlp"], exclude="down", layers=[0, 1, 3])
    options = {"temperature": 1.5, "seed": 7, "top_k": 50, "top_p": 0.95, "repetition_penalty": 1.2}
    text = model.generate("the", adapter=adapter, max_new_tokens=40, **options).text
    stop = next(character for character in text[5:] if character.isalpha())

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--include", "q_proj", "--include", "mlp", "--exclude", "down", "--layers", "0-1,3"]
    flags += ["--quantize", "int4", "--stop", "absent", "--stop", stop, "--threads", 1]
    out, err = run("generate", saved.model, "the", "--adapter", saved.adapter, *flags)
    assert out == text.partition(stop)[0] + "\n"
    assert "ended by stop" in err
    assert torch.get_num_threads() == 1


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_a_draft_leaves_the_text_alone_and_its_guesses_are_counted(run, saved, command):
    arguments = (command, saved.model, "the sea, the sea, the", "--temperature", 0, "--max-new-tokens", 40)
    plain = run(*arguments, "--draft", "false")
    drafted = run(*arguments, "--draft", saved.model, "--draft-quantize", "int8")
    assert plain.out == drafted.out == run(*arguments, "--draft", "lookup").out
    assert "guesses kept" in drafted.err and "guesses" not in plain.err
    assert "needs a model" in run(*arguments, "--draft-quantize", "int8", status=2).err
    assert (
        "invalid choice" in run(*arguments, "--draft", saved.model, "--draft-quantize", "int3", status=2).err
    )
    assert "native backend" in run(*arguments, "--draft", saved.model, "--backend", "torch", status=2).err


def test_chat_answers_one_message_that_follows_the_flags(run, saved, tokenizer):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    out, _ = run("chat", saved.model, "--system", "Be brief.", *GREEDY, "Hello")
    assert out == answer(saved.base, tokenizer, messages) + "\n"


def test_chat_holds_a_conversation_over_stdin(run, saved, tokenizer):
    messages, expected = [], ""
    for line in ("Hello", "And then?"):
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": answer(saved.base, tokenizer, messages)})
        expected += messages[-1]["content"] + "\n"
    assert run("chat", saved.model, *GREEDY, stdin="Hello\n\nAnd then?\n").out == expected


def test_an_interrupt_ends_a_reply_but_not_the_chat(run, saved, monkeypatch):
    real, generations = tlu.Generation.__next__, []

    def interrupted_at_the_second_piece(generation):
        generations.append(generation)
        if len(generations) == 2:
            raise KeyboardInterrupt
        return real(generation)

    monkeypatch.setattr(tlu.Generation, "__next__", interrupted_at_the_second_piece)
    _, err = run("chat", saved.model, *GREEDY, stdin="one\ntwo\n")
    assert len(set(generations)) == 2
    assert err.count("tokens/s") == 1


def test_a_message_that_is_too_long_does_not_end_the_chat(run, saved):
    out, err = run("chat", saved.model, *GREEDY, stdin="x" * 300 + "\nHello\n", status=2)
    assert "would pass" in err
    assert out == run("chat", saved.model, "Hello", *GREEDY).out


def test_pictures_go_into_the_first_message_only(run, tmp_path):
    save_tiny_vlm(folder := tmp_path / "model")
    noise(30, 11).save(path := tmp_path / "a b.png")
    session, options = tlu.load_model(folder).session(), {"temperature": 0, "max_new_tokens": 8}
    replies = [session.chat(message, **options).text for message in ([asking("the", path, path)], "and")]
    out, _ = run("chat", folder, "--image", path, "--image", path, *GREEDY, stdin="the\nand\n")
    assert out == "\n".join([*replies, ""])
    assert "none.png" in run("chat", folder, "the", "--image", tmp_path / "none.png", status=2).err


def test_slide_keeps_the_system_prompt(run, saved, tokenizer):
    system, message = "answer in the west", "the rain in the west is at the sea " * 4
    opening = f"<|begin|><|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n"
    kept = len(tokenizer.encode(opening, add_special_tokens=False))
    command = ("chat", saved.model, message, "--system", system, "--slide", *GREEDY, "--max-length")
    session = tlu.load_model(saved.model).session(max_length=48, slide=True, keep_first=kept)
    out, err = run(*command, 48)
    assert out == session.chat(message, system=system, temperature=0, max_new_tokens=8).text + "\n"
    assert "warning" not in err and out != run(*command, 48, "--keep-first", 4).out
    assert "leaves too little for the chat" in run(*command, 16, status=2).err
