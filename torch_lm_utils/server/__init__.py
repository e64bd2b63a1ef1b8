"""`torch-lm serve`: OpenAI's HTTP interface over one batch. It needs the `serve` extra."""

from torch_lm_utils.extras import import_extra

for _package in ("pydantic", "starlette", "uvicorn"):
    import_extra(_package)
