"""The typed methods of pygraph."""

import textwrap
from collections.abc import Iterator

from .model import NOTICE, Family, Op, Parameter, Signature, Target

FOLDER = "python/treadle/_operations"

# Ops are named slice, max and abs, and parameters are named after enumerations, so types are spelled in full.
IMPORTS = """
from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from typing import Any, overload

from treadle import _arguments
from treadle import _compiled_module as core
from treadle._compiled_module import tensor
"""
TYPES = {
    "tensor": "tensor",
    "tensors": "Sequence[tensor]",
    "tensor_or_number": "tensor | float",
    "callback": "Callable[[Any, tensor], tensor]",
    "output": "tensor",
    "flag": "bool",
    "integer": "int",
    "real": "float",
    "integers": "Sequence[int]",
    "bounds": "Sequence[builtins.slice]",
    "steps": "Sequence[builtins.slice]",
    "fractions": "Sequence[int | tuple[int, int]]",
}
FORMS = ("bounds", "steps", "fractions")


def type_of(target: Target) -> str:
    return f"core.{target.enum.python}" if target.enum else TYPES[target.kind]


def literal(target: Target, text: str) -> str:
    if target.enum and text != "None":
        return f"{type_of(target)}.{text}"
    return {"[]": "()", "true": "True", "false": "False"}.get(text, text)


def assignment(target: Target, value: str) -> str:
    if callback := target.callback:
        source = f'"{callback.op}", "{callback.op_output}", {tuple(callback.shared)}'
        return f'node.callback("{target.name}", {value}, {source})'
    if target.enum:
        return f'node.enum("{target.name}", {value}, {type_of(target)})'
    if target.kind in FORMS:
        return f'node.integers("{target.name}", _arguments.{target.kind}({value}))'
    return f'node.{target.kind}("{target.name}", {value})'


def declaration(parameter: Parameter, follows_default: bool) -> str:
    if parameter.name == "name":
        return f"name: str = {parameter.default}"
    if parameter.name == "compute_data_type":
        return f"compute_data_type: core.data_type = core.data_type.{parameter.default}"
    # Python has no required parameter after an optional one. The library reports it if it is left out.
    default = parameter.default or ("None" if follows_default else None)
    forms = [f"tuple[{', '.join(map(type_of, form))}]" for form in parameter.tuples]
    type_ = " | ".join(dict.fromkeys(forms)) or type_of(parameter.targets[0])
    if default is None:
        return f"{parameter.name}: {type_}"
    if default == "None":
        return f"{parameter.name}: {type_} | None = None"
    return f"{parameter.name}: {type_} = {literal(parameter.targets[0], default)}"


def head(name: str, op: Op, signature: Signature) -> str:
    parameters = signature.parameters
    declarations = [declaration(p, any(q.default for q in parameters[:i])) for i, p in enumerate(parameters)]
    result = "tensor" if len(op.results) == 1 else "list[tensor]"
    return f"def {name}({', '.join(['self: core.GraphBase', *declarations])}) -> {result}:"


def docstring(op: Op, signature: Signature) -> str:
    fixed = "".join(f" Here {target.name} is {value}." for target, value in signature.fixed)
    results = ", ".join(result.name + " (or None)" * result.is_optional for result in op.results)
    paragraphs = (textwrap.fill(text, 112) for text in (op.summary + fixed, f"Returns {results or 'nothing'}."))
    return textwrap.indent('"""' + "\n\n".join(paragraphs).replace("\\", "\\\\") + '\n"""', "    ")


def unpacking(parameter: Parameter) -> Iterator[str]:
    forms = tuple(tuple(target.kind for target in form) for form in parameter.tuples)
    yield f'form, items = _arguments.unpack("{parameter.name}", {parameter.name}, {forms})'
    for index, form in enumerate(parameter.tuples):
        yield f"if form == {index}:"
        yield from (f"    {assignment(target, f'items[{i}]')}" for i, target in enumerate(form))


def function(name: str, op: Op, signature: Signature) -> str:
    names = {parameter.name for parameter in signature.parameters}
    common = "".join(f", {key}" if key in names else ", None" for key in ("name", "compute_data_type"))
    lines = [f'node = core.Node("{op.name}"{common})']
    for parameter in signature.parameters:
        lines += (
            unpacking(parameter) if parameter.tuples else (assignment(t, parameter.name) for t in parameter.targets)
        )
    lines += (assignment(target, literal(target, value)) for target, value in signature.fixed)
    results = [(result.name, result.position) for result in op.results]
    lines.append(f"return self._add_node(node, {results})" + "[0]" * (len(results) == 1))
    return "\n".join([head(name, op, signature), docstring(op, signature), *(f"    {line}" for line in lines)])


def functions(name: str, forms: list[tuple[Op, Signature]]) -> Iterator[str]:
    if len(forms) == 1:
        yield function(name, *forms[0])
        return
    hidden = [f"_{name}_{index}" for index in range(len(forms))]
    yield from (function(hidden_name, *form) for hidden_name, form in zip(hidden, forms, strict=True))
    yield from (f"@overload\n{head(name, *form)} ..." for form in forms)
    yield (
        f"def {name}(self: core.GraphBase, *args: Any, **kwargs: Any) -> Any:\n{docstring(*forms[0])}\n"
        f"    return _arguments.call_first_match([{', '.join(hidden)}], self, *args, **kwargs)"
    )


def forms_by_name(family: Family) -> dict[str, list[tuple[Op, Signature]]]:
    forms: dict[str, list[tuple[Op, Signature]]] = {}
    for op in family.ops:
        for signature in op.python:
            forms.setdefault(signature.name, []).append((op, signature))
    return forms


def family_module(family: Family) -> str:
    texts = (text for name, forms in forms_by_name(family).items() for text in functions(name, forms))
    return "\n".join([f'"""{family.notice}"""', IMPORTS, *texts, ""])


def files(families: list[Family]) -> dict[str, str]:
    families = [family for family in families if forms_by_name(family)]
    index = [
        f'"""{NOTICE.format(source="")}"""',
        "from treadle._compiled_module import GraphBase",
        *(f"from treadle._operations import {family.name} as _{family.name}" for family in families),
        "class Operations(GraphBase):",
        *(f"    {name} = _{family.name}.{name}" for family in families for name in forms_by_name(family)),
    ]
    modules = {f"{FOLDER}/{family.name}.py": family_module(family) for family in families}
    return modules | {f"{FOLDER}/__init__.py": "\n".join(index)}
