"""Loading a `torch.export` archive without running code from it.

torch's loader trusts its file. It unpickles, loads compiled libraries, evaluates shape expressions and
guards, imports the modules that a pytree names, calls whatever a node targets, and pastes names into Python
that it runs. So every member of an archive, and every string in its JSON, must have a known harmless form.
"""

import io
import json
import re
import reprlib
import zipfile
from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import IO, Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import keystr, tree_leaves_with_path

from torch_lm_utils.errors import FormatError
from torch_lm_utils.storage.formats.json_file import check_not_lfs_pointer, parse_json

_GRAPH = "models/model.json"
_TENSOR_LISTS = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")
_EXAMPLES = "data/sample_inputs/model.pt"
_INERT_MEMBER = re.compile(
    r"archive_format|archive_version|byteorder|(\.data/)?(version|serialization_id)"
    r"|data/weights/weight_\d+|data/constants/tensor_\d+|extra/.+"
)

_NAME = re.compile(r"\w*")
_ATTRIBUTE_PATH = re.compile(r"(?!(.*\.)?__\w+__(\.|$))[\w .-]*")
_SUBSCRIPTS = r"(\[\d+\]|\['[\w .-]*'\])*+"
_SHAPE_EXPRESSION = re.compile(
    r"(Symbol\('[a-z]+\d+'|Float\('[\d.e+-]+'|[a-z_]+=(True|False|\d+)|true|false|(int_)?oo|[\d,) -]"
    r"|(Integer|Rational|Add|Mul|Pow|Max|Min|Abs|And|Or|Not|Equality|Unequality|(Strict)?(Less|Greater)Than"
    r"|(Floor|Ceil|Clean|IntTrue|FloatTrue)Div|(Python)?Mod|(Floor|Ceil|Trunc|Round)ToInt|ToFloat"
    r"|PowByNatural|FloatPow)\()*+"
)
_GUARD = re.compile(
    rf"(\bL{_SUBSCRIPTS}(\.(size|stride)\(\)\[\d+\]|\.storage_offset\(\))?"
    r"|\b(and|or|not|max|min|abs|math\.(floor|ceil|trunc)|\d+(\.\d+)?)\b|[-+*/%<>=!(), ])*+"
)
_TREE_CONTEXT = re.compile(r'[\w.]*|(\[|\]|, |\d+|"[\w .-]*")*+')
_OPERATOR = re.compile(r"torch\.ops\.(aten|prims|torch_lm_utils)\.\w+\.\w+")
_ARITHMETIC_OR_CONTROL_FLOW = re.compile(
    r"_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|eq|ne|lt|le|gt|ge|and_|or_|[lr]shift)"
    r"|math\.trunc|torch\.(sym_(not|int|float|ite|max|min)|_?sym_sqrt)"
    r"|torch\.ops\.higher_order\.(cond|while_loop|map_impl|scan|wrap_with_(set_grad_enabled|autocast))"
)


class _UnsafeError(Exception):
    """Says what in an archive could run code."""


def load_program(path: Path) -> ExportedProgram:
    """What `torch.export.save` wrote, if it holds only plain tensors and a graph of known operators."""
    # `torch.export.load` would fall back on an older format, which is all pickles.
    from torch.export.pt2_archive._package import load_pt2

    check_not_lfs_pointer(path)
    with path.open("rb") as file:
        try:
            _check_archive(file, path.stat().st_size)
            file.seek(0)
            return load_pt2(file).exported_programs["model"]
        except _UnsafeError as error:
            raise FormatError(
                f"{path} is refused, because {error} could run code. If you trust the file, "
                "read it with torch.export.load yourself, and pass the program."
            ) from None
        except Exception as error:
            raise FormatError(
                f"{path} is incomplete, or holds no program that torch {torch.__version__} reads: {error}"
            ) from error


def _check_archive(file: IO[bytes], size: int) -> None:
    from torch.export.pt2_archive import PT2ArchiveReader

    with zipfile.ZipFile(file) as listing:
        if sum(member.file_size for member in listing.infolist()) > size:
            raise ValueError("its members are larger than it is, and torch.export.save does not compress")
    file.seek(0)
    # Check with the reader that will load it: a crafted zip can show two readers different members.
    archive = PT2ArchiveReader(file)
    for member in archive.get_file_names():
        if member not in (_GRAPH, *_TENSOR_LISTS, _EXAMPLES) and not _INERT_MEMBER.fullmatch(member):
            raise _UnsafeError(f"its member {member!r}")
    for member in (_GRAPH, *_TENSOR_LISTS):
        document = parse_json(archive.read_bytes(member), member)
        for fields, value in _strings(document):
            if not _is_harmless(fields, value):
                raise _UnsafeError(f"the {fields[-1]} {value[:200]!r} in {member}")
        for name, entry in document.get("config", {}).items():
            if entry["use_pickle"]:
                raise _UnsafeError(f"the pickled constant {name!r}")
    if examples := archive.read_bytes(_EXAMPLES):
        _check_examples(examples)


def _check_examples(pickled: bytes) -> None:
    """torch unpickles these in full if `weights_only` fails, and pastes their keys into guards."""
    try:
        examples = torch.load(io.BytesIO(pickled), weights_only=True)
    except Exception:
        raise _UnsafeError(f"the pickled example inputs in {_EXAMPLES}") from None
    for keys, _ in tree_leaves_with_path(examples):
        if not re.fullmatch(_SUBSCRIPTS, keystr(keys)):
            raise _UnsafeError(f"the example input {reprlib.repr(keystr(keys))}")


def _strings(value: object, fields: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Every string in a JSON value, with the fields that lead to it. A key's last field is "key"."""
    if isinstance(value, str):
        yield fields, value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, fields)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield (*fields, "key"), key
            yield from _strings(item, (*fields, key))


def _is_harmless(fields: tuple[str, ...], text: str) -> bool:
    if fields[-1] in ("as_string", "as_strings") and fields[:3] == ("graph_module", "graph", "nodes"):
        return True  # An operator's arguments are quoted properly, unlike the program's own.
    if fields == ("range_constraints", "key") or fields[-2:] in _COMMENTS:
        return True
    return bool(_FORMS.get(fields[-1], _NAME.fullmatch)(text))


def _is_operator(target: str) -> bool:
    if not _OPERATOR.fullmatch(target):
        return bool(_ARITHMETIC_OR_CONTROL_FLOW.fullmatch(target))
    operator = attrgetter(target.removeprefix("torch."))(torch)
    return isinstance(operator, torch._ops.OpOverload) and "filename" not in str(operator._schema)


def _is_tree(text: str) -> bool:
    """Whether keys alone describe a pytree's nodes. An enum or a defaultdict names a module to import."""

    def is_plain(node: dict[str, Any]) -> bool:
        context = node["context"]
        has_keys = context is None or (isinstance(context, str) and bool(_TREE_CONTEXT.fullmatch(context)))
        return has_keys and all(map(is_plain, node["children_spec"]))

    _, root = json.loads(text)
    return is_plain(root)


_COMMENTS = {
    ("metadata", field)
    for field in ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom", "from_node")
}

# By field. Any other string must be a bare name, so a field that a later torch adds is not let through.
_FORMS: dict[str, Callable[[str], object]] = {
    "target": _is_operator,
    "as_operator": _is_operator,
    "expr_str": _SHAPE_EXPRESSION.fullmatch,
    "guards_code": _GUARD.fullmatch,
    "in_spec": _is_tree,
    "out_spec": _is_tree,
    "path_name": re.compile(r"(weight|tensor)_\d+").fullmatch,
    "torch_version": re.compile(r"[\w.+<=-]*").fullmatch,
    **dict.fromkeys(
        ("key", "fqn", "parameter_name", "buffer_name", "tensor_constant_name"), _ATTRIBUTE_PATH.fullmatch
    ),
    **dict.fromkeys(("as_string", "as_float", "as_floats"), re.compile(r"[\w .-]*").fullmatch),
}
