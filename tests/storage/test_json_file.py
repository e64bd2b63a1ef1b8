import json
import os

import pytest

import torch_lm_utils as tlu
from support.stored import LFS_POINTER, count_refusals, damaged_bytes
from torch_lm_utils.storage.formats.json_file import MAX_JSON_BYTES, MAX_JSON_DEPTH, read_json

DOCUMENT = {"name": "modèle", "sizes": [1, 2.5, None], "nested": {"on": True}}


def nested(depth):
    return '{"a":' * (depth - 1) + "{}" + "}" * (depth - 1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "config.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(path, encoding):
    path.write_text(json.dumps(DOCUMENT, indent=2, ensure_ascii=False), encoding=encoding, newline="\r\n")
    assert read_json(path) == DOCUMENT


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        pytest.param(LFS_POINTER, "Git LFS pointer", id="pointer"),
        pytest.param("", "not valid JSON", id="empty"),
        pytest.param('{\n"a": 1,\n"b"', "line 3", id="cut"),
        pytest.param("[1]", "expected a JSON object", id="list"),
        pytest.param('{"a": ' + "9" * 5000 + "}", "not valid JSON", id="huge number"),
        pytest.param(nested(MAX_JSON_DEPTH + 1), "nested deeper", id="deep"),
        pytest.param("[" * 100_000, "nested deeper", id="very deep"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(path, text, cause):
    path.write_text(text)
    with pytest.raises(tlu.FormatError, match=rf"config\.json .*{cause}"):
        read_json(path)


def test_the_limits_are_where_they_are_stated(path):
    path.write_text(nested(MAX_JSON_DEPTH))
    assert read_json(path) == json.loads(nested(MAX_JSON_DEPTH))
    os.truncate(path, MAX_JSON_BYTES + 1)
    with pytest.raises(tlu.FormatError, match="limit for JSON"):
        read_json(path)


def test_a_mutated_file_gives_only_our_errors(path):
    assert (
        count_refusals(path, damaged_bytes(json.dumps(DOCUMENT).encode(), 300), lambda: read_json(path)) > 150
    )
