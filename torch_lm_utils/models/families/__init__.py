"""Every family and multimodal wrapper, by `model_type`. CONTRIBUTING.md says how to add one."""

from importlib import import_module
from pkgutil import iter_modules

from torch_lm_utils.models.families.family import Family, Wrapper

_FILES = [import_module(f"{__name__}.{file.name}") for file in iter_modules(__path__)]
_DEFINED = [value for file in _FILES for value in vars(file).values()]

FAMILIES = {family.model_type: family for family in _DEFINED if isinstance(family, Family)}
WRAPPERS = {wrapper.model_type: wrapper for wrapper in _DEFINED if isinstance(wrapper, Wrapper)}
