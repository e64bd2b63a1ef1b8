"""Which constants an exported program may write to while it runs."""

import operator

from torch import fx
from torch.export import ExportedProgram


def written_constants(program: ExportedProgram) -> set[str]:
    """The names of the parameters, buffers and constants that it may write to. In doubt, one is included."""
    signature = program.graph_signature
    targets = {spec.arg.name: spec.target for spec in signature.input_specs}
    placeholders = program.graph.find_nodes(op="placeholder")
    # A functional graph declares its writes as outputs. Any other has them as in-place operators.
    declared = {spec.target for spec in signature.output_specs}
    in_place = {targets[node.name] for node in placeholders if _may_be_written(node)}
    return {name for name in declared | in_place if name}


def _may_be_written(start: fx.Node) -> bool:
    """Follow a value through its views, looking for an operator that writes to one."""
    pending, seen = [start], {start}
    while pending:
        node = pending.pop()
        for user in node.users:
            writes, aliases = _effect(user, node)
            if writes:
                return True
            if aliases and user not in seen:
                seen.add(user)
                pending.append(user)
    return False


def _effect(user: fx.Node, value: fx.Node) -> tuple[bool, bool]:
    """Whether `user` may write to its argument `value`, and whether its result may be a view of it."""
    if user.target is operator.getitem:
        return False, True
    if (schema := getattr(user.target, "_schema", None)) is None:
        # Control flow and no_grad blocks run subgraphs, which are passed as attributes.
        owner = user.graph.owning_module
        bodies = [getattr(owner, str(node.target)) for node in user.all_input_nodes if node.op == "get_attr"]
        graphs = [body.graph for body in bodies if isinstance(body, fx.GraphModule)]
        inputs = (node for graph in graphs for node in graph.find_nodes(op="placeholder"))
        return any(map(_may_be_written, inputs)), bool(graphs)
    given = dict(zip((argument.name for argument in schema.arguments), user.args, strict=False))
    given |= user.kwargs
    annotations = [
        argument.alias_info
        for argument in schema.arguments
        if argument.alias_info is not None and _mentions(given.get(argument.name), value)
    ]
    return any(annotation.is_write for annotation in annotations), bool(annotations)


def _mentions(argument: object, value: fx.Node) -> bool:
    return argument is value or (isinstance(argument, list | tuple) and value in argument)
