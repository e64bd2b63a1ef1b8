"""A model as lm-eval's `LM`. It needs the `eval` extra."""

from torch_lm_utils.extras import import_extra

import_extra("lm_eval")

from torch_lm_utils.evaluation.harness import TorchLM  # noqa: E402

__all__ = ["TorchLM"]
