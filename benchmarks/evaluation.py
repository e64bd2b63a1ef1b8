"""`TorchLM` beside lm-eval's transformers backend, on the model-written, model-labelled questions.jsonl."""

import json
import logging
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stderr
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import torch_lm_utils as tlu
from benchmarks.checkpoints import SMALL, checkpoint, random_adapter
from benchmarks.engines import interleaved_medians
from benchmarks.report import OURS, TRANSFORMERS, Table, verdict
from benchmarks.settings import Settings

QUESTION = "Question: {{question}}\nAnswer:"
PASSAGE = "{{passage}}\n" + QUESTION
METRICS = ("acc", "acc_norm")
BATCH_SIZES = (1, 8, 32)
MAX_ROUNDS = 3
TARGET = 3
TOLERANCE = 2e-3


class Run:
    """One evaluation of the first `limit` questions: its time, and each question's marks and scores."""

    def __init__(self, lm: Any, prompt: str, limit: int | None = None) -> None:
        import datasets
        import lm_eval
        from lm_eval.tasks import TaskManager

        lines = Path(__file__).with_name("questions.jsonl").read_text(encoding="utf-8").splitlines()
        config = {
            "task": "reading",
            "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(list(map(json.loads, lines)))},
            "test_split": "test",
            "num_fewshot": 0,
            "output_type": "multiple_choice",
            "doc_to_text": prompt,
            "doc_to_choice": "answers",
            "doc_to_target": "label",
            "metric_list": [{"metric": name} for name in METRICS],
        }
        with redirect_stderr(StringIO()):  # Its progress bars.
            tasks = TaskManager(include_defaults=False).load([config])
            start = time.perf_counter()
            samples = lm_eval.evaluate(lm, tasks, limit=limit)["samples"]["reading"]
            self.seconds = time.perf_counter() - start
        self.marks = [[sample[name] for name in METRICS] for sample in samples]
        self.scores = torch.tensor([[score for score, _ in sample["filtered_resps"]] for sample in samples])


def multiple_choice(settings: Settings) -> Iterator[Table]:
    from torch_lm_utils.evaluation import TorchLM

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    folder, rounds = checkpoint(SMALL), min(settings.repeats, MAX_ROUNDS)
    model, adapter = tlu.load_model(folder, backend="native"), random_adapter(folder, seed=0)
    dtypes, rows = _useful_dtypes(folder), []
    for title, prompt, tune, target in [
        ("a passage and a question", PASSAGE, None, TARGET),
        ("the same, with a rank-16 adapter", PASSAGE, adapter, TARGET),
        ("the question alone", QUESTION, None, None),
    ]:
        ours = TorchLM(model, adapter=tune)
        first = Run(ours, prompt)
        name, peer, exact = _best_peer(folder, dtypes, tune, prompt)
        trials = {OURS: partial(_seconds, ours, prompt), TRANSFORMERS: partial(_seconds, peer, prompt)}
        found = {key: own["seconds"] for key, own in interleaved_medians(trials, rounds).items()}
        ratio, error = found[TRANSFORMERS] / found[OURS], (first.scores - exact.scores).abs().max().item()
        is_same = first.marks == exact.marks and error < TOLERANCE
        rows.append(
            {
                "prompt": title,
                OURS: f"{found[OURS]:.2f}",
                TRANSFORMERS: f"{found[TRANSFORMERS]:.2f} ({name})",
                "ratio": f"{ratio:.2f}x",
                "largest difference": f"{error:.1e}",
                **verdict(
                    f"{target}x, same scores" if target else "same scores", is_same and ratio >= (target or 0)
                ),
            }
        )
    note = (
        f"Seconds in `lm_eval.evaluate` for {len(first.marks)} questions with four answers each, on {SMALL} "
        f"in 16 bits, over {rounds} rounds. transformers has the best of batch sizes {BATCH_SIZES}, and "
        "bfloat16 if that is faster and marks each question as float32 does. The difference is in an "
        "answer's log-probability, from transformers' in float32."
    )
    yield Table("lm-eval", note, rows)


def _seconds(lm: Any, prompt: str) -> dict[str, float]:
    return {"seconds": Run(lm, prompt).seconds}


def _peer(folder: Path, dtype: torch.dtype, adapter: tlu.Adapter | None = None) -> Any:
    from lm_eval.models.huggingface import HFLM

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    if adapter is not None:
        with tempfile.TemporaryDirectory() as saved:
            adapter.save(saved)
            model = peft.PeftModel.from_pretrained(model, saved)
    return HFLM(model, tokenizer=str(folder), batch_size=BATCH_SIZES[1], softmax_dtype=torch.float32)


def _useful_dtypes(folder: Path) -> list[torch.dtype]:
    """float32, and bfloat16 unless it is far slower, as on a processor with no instructions for it."""
    peers = {dtype: _peer(folder, dtype) for dtype in (torch.float32, torch.bfloat16)}
    seconds = {dtype: min(Run(lm, PASSAGE, 1).seconds for _ in range(2)) for dtype, lm in peers.items()}
    return [dtype for dtype in peers if seconds[dtype] < 1.5 * seconds[torch.float32]]


def _best_peer(
    folder: Path, dtypes: list[torch.dtype], adapter: tlu.Adapter | None, prompt: str
) -> tuple[str, Any, Run]:
    """The name of transformers' fastest settings, an `HFLM` with those, and a run in float32."""
    peers, runs = {dtype: _peer(folder, dtype, adapter) for dtype in dtypes}, {}
    for dtype, lm in peers.items():
        for size in BATCH_SIZES:
            lm.batch_size_per_gpu = size
            runs[dtype, size] = Run(lm, prompt)
    exact = runs[torch.float32, BATCH_SIZES[0]]
    dtype, size = min((key for key in runs if runs[key].marks == exact.marks), key=lambda k: runs[k].seconds)
    peers[dtype].batch_size_per_gpu = size
    return f"{str(dtype).removeprefix('torch.')}, batches of {size}", peers[dtype], exact
