"""Finds a layer's rope among a config's fields, in either spelling, as transformers does."""

from torch_lm_utils.models.blocks import Rope
from torch_lm_utils.models.config.fields import Fields
from torch_lm_utils.models.config.rope_scaling import (
    PARTIAL,
    TRAINED_LENGTH,
    kind_field,
    read_base,
    read_rope,
    rope_settings,
)
from torch_lm_utils.models.families.family import FULL, SLIDING, Family


def layer_rope(config: Fields, family: Family, head_dim: int, *, slides: bool) -> Rope:
    """The rope of a layer with heads of this size, which has a window if it `slides`."""
    if family.sliding_theta:
        scaling, parameters = config.section("rope_scaling"), config.section("rope_parameters")
        if slides:
            settings = parameters.section(SLIDING)
            if "rope_theta" not in settings.values:
                settings = settings.over({"rope_theta": family.sliding_theta(config)})
        else:
            settings = parameters.section(FULL)
            if not parameters.values:
                settings = parameters.over({"rope_type": "default"})
            if scaling.values:
                settings = scaling.over(settings.values)
        return _rope(config, family, head_dim, settings)

    settings = rope_settings(config)
    for name in (FULL, SLIDING):
        if name in settings.values:
            raise settings.unsupported(name, "This model_type has one rope table for all its layers.")
    if config.has(TRAINED_LENGTH):
        settings = settings.updated({TRAINED_LENGTH: config.integer(TRAINED_LENGTH, low=2)})
    return _rope(config, family, head_dim, settings)


def with_nested_rope(config: Fields, family: Family) -> Fields:
    """Some versions of transformers saved the full layers' settings where later ones look for two tables."""
    settings = config.section("rope_parameters").values
    if family.sliding_theta and settings and not settings.keys() & {FULL, SLIDING}:
        return config.updated({"rope_parameters": {FULL: settings}})
    return config


def _rope(config: Fields, family: Family, head_dim: int, settings: Fields) -> Rope:
    """One table, from its `settings` and from what the older spelling keeps beside them in `config`."""
    values = dict(settings.values)
    if "rope_theta" not in values:
        values["rope_theta"] = read_base(config, "rope_theta")
    kind = values.get(kind_field(settings), "default")
    if isinstance(kind, str) and kind in family.rope_aliases:
        values["rope_type"] = family.rope_aliases[kind]
    if kind == "dynamic":  # It starts to stretch at max_position_embeddings, whatever else is given.
        values.pop(TRAINED_LENGTH, None)
    if family.sliding_theta:  # transformers does not look for it in a per-layer table.
        values.pop("truncate", None)

    settings = Fields(values, settings.origin, settings.path)
    dim = head_dim
    owner = settings if PARTIAL in values else config
    if kind == "proportional":
        if owner.has(PARTIAL):
            settings = settings.updated({PARTIAL: owner.values[PARTIAL]})
    elif PARTIAL in family.defaults:
        dim = int(head_dim * owner.number(PARTIAL))
        if not 0 < dim <= head_dim:
            raise owner.invalid(PARTIAL, f"from {2 / head_dim:.3g} to 1")
        if dim % 2:
            raise owner.unsupported(PARTIAL, f"It gives an odd number of channels, {dim}.")
    elif kind != "default" and owner.has(PARTIAL) and owner.number(PARTIAL) != 1:
        # transformers ignores the field in these families, and fails on it once rope is scaled.
        raise owner.unsupported(PARTIAL, "This model_type turns every channel of a head.")
    return read_rope(settings, dim, config.integer("max_position_embeddings"))
