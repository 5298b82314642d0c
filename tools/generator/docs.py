"""The op reference: an index, and a page for each family."""

from collections.abc import Iterator

from .model import NOTICE, Family, Op, Signature, Target

FOLDER = "docs/ops"
INDEX = "docs/ops.md"

INTRODUCTION = """# Operations

Each page gives an op's ports and attributes, which are the names that the C interface, JSON descriptions and error
messages use, and its spellings in Python and C++. A C++ call takes its attribute class last; every such class also has
`set_name` and `set_compute_data_type`.
"""
KINDS = {
    "tensor": "input",
    "tensors": "list of inputs",
    "tensor_or_number": "input or number",
    "callback": "input, made by a function",
    "output": "output, made by the program",
}


def row(target: Target) -> str:
    kind = f"`{target.enum.python}`" if target.enum else KINDS.get(target.kind, target.kind)
    return f"| `{target.name}` | {kind} | {'' if target.is_optional else 'required'} |"


def spelled(signature: Signature | str) -> str:
    if isinstance(signature, str):
        return signature.partition("{")[0].strip()
    parameters = (f"{p.name}={p.default}" if p.default else p.name for p in signature.parameters)
    return f"{signature.name}({', '.join(parameters)})"


def section(op: Op) -> Iterator[str]:
    yield f"\n## {op.name}\n\n{op.summary}\n\n| Name | Kind | |\n|---|---|---|"
    yield from map(row, op.inputs + op.attributes + op.given_outputs)
    yield from (f"| `{r.name}` | output | {'not always present' if r.is_optional else ''} |" for r in op.results)
    if op.python:
        yield "\nPython:\n"
        yield from (f"- `{spelled(signature)}`" for signature in op.python)
    if op.cpp_calls:
        yield f"\nC++, with `{op.cpp_class}`:\n"
        yield from (f"- `{spelled(call)}`" for call in op.cpp_calls)
    if op.cpp_setters:
        yield "- Setters: " + ", ".join(f"`{spelled(setter)}`" for setter in op.cpp_setters)


def page(family: Family) -> str:
    lines = [line for op in family.ops for line in section(op)]
    return "\n".join([f"<!-- {family.notice} -->", f"# Operations: {family.name.replace('_', ' ')}", *lines, ""])


def files(families: list[Family]) -> dict[str, str]:
    links = (f"- [{f.name}](ops/{f.name}.md): {', '.join(f'`{op.name}`' for op in f.ops)}" for f in families)
    index = "\n".join([f"<!-- {NOTICE.format(source='')} -->", INTRODUCTION, *links, ""])
    return {f"{FOLDER}/{family.name}.md": page(family) for family in families} | {INDEX: index}
