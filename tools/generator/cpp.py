"""The C++ attribute classes, and the methods of Graph that take them."""

import itertools
import re
import textwrap
from collections.abc import Iterator

from .model import NOTICE, Family, Op, Parameter, Signature, Target

FOLDER = "include/treadle/ops"

TYPES = {
    "tensor": ["const TensorPtr&"],
    "tensors": ["const std::vector<TensorPtr>&"],
    "tensor_or_number": ["const TensorPtr&", "float"],
    "callback": ["const TensorFunction&"],
    "output": ["const TensorPtr&"],
    "flag": ["bool"],
    "integer": ["int64_t"],
    "real": ["double"],
    "integers": ["const std::vector<int64_t>&"],
    "bounds": ["const std::vector<std::pair<int64_t, int64_t>>&"],
    "fractions": ["const Fractions&"],
}
COSTLY_KINDS = ("tensors", "callback", "bounds", "fractions")
SETTERS = {
    "tensor": 'set_input("{}", {})',
    "tensors": 'set_input("{}", {})',
    "tensor_or_number": 'set_input("{}", {})',
    "output": 'set_output("{}", {})',
    "flag": 'set_integer("{}", {})',
    "integer": 'set_integer("{}", {})',
    "enum": 'set_integer("{}", {})',
    "real": 'set_real("{}", {})',
    "integers": 'set_integers("{}", {})',
    "bounds": 'set_integers("{}", detail::flattened({}))',
    "fractions": 'set_integers("{}", {}.pairs())',
}


def variable(parameter: Parameter) -> str:
    """dO must not become a keyword."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", parameter.name).lower()
    return "d_o" if name == "do" else name  # A keyword.


def literal(target: Target, text: str) -> str:
    if target.enum:
        return f"{target.enum.cpp}::{text}"
    return {"None": "nullptr", "True": "true", "False": "false", "[]": "{}"}.get(text, text)


def assignment(target: Target, value: str) -> str:
    if not (callback := target.callback):
        return SETTERS[target.kind].format(target.name, value)
    shared = ", ".join(f'"{name}"' for name in callback.shared)
    ports = f'"{target.name}", "{target.name}_ARGUMENT", "{callback.op}", "{callback.op_output}", {{{shared}}}, {{}}'
    return f"set_callback({{{ports}}}, {value})"


def body(signature: Signature, node: str) -> str:
    values = [(target, variable(p)) for p in signature.parameters for target in p.targets]
    values += [(target, literal(target, value)) for target, value in signature.fixed]
    return "".join(f"{node}.{assignment(target, value)};\n" for target, value in values)


def declarations(parameter: Parameter) -> list[str]:
    target = parameter.targets[0]
    default = f" = {literal(target, parameter.default)}" if parameter.default else ""
    types = [target.enum.cpp] if target.enum else TYPES[target.kind]
    return [f"{type_} {variable(parameter)}{default}" for type_ in types]


def overloads(signature: Signature) -> Iterator[tuple[str, ...]]:
    return itertools.product(*map(declarations, signature.parameters))


def setters(name: str, setter: Signature | str) -> Iterator[str]:
    if isinstance(setter, str):
        yield f"{name}& {setter[:-1]} return *this; }}"
        return
    is_costly = any(target.kind in COSTLY_KINDS for parameter in setter.parameters for target in parameter.targets)
    for parameters in overloads(setter):
        head = f"{'TREADLE_LAZY ' * is_costly}{name}& {setter.name}({', '.join(parameters)})"
        yield f"{head} {{\n{body(setter, 'node_')}return *this; }}"


def attribute_class(name: str, ops: list[Op]) -> str:
    members = dict.fromkeys(text for op in ops for setter in op.cpp_setters for text in setters(name, setter))
    public = "public:\n" + "\n".join(members) if members else ""
    aliases = "".join(dict.fromkeys(f"using {op.cpp_alias} = {name};\n" for op in ops if op.cpp_alias))
    return f"class {name} : public Attributes<{name}> {{{public}}};\n{aliases}"


def methods(op: Op, call: Signature) -> Iterator[str]:
    is_single = len(op.results) == 1
    comment = f"{op.summary} Returns {', '.join(result.name for result in op.results) or 'nothing'}."
    results = ", ".join(f'{{"{result.name}", {result.position}}}' for result in op.results)
    for parameters in overloads(call):
        yield (
            "".join(f"/// {line}\n" for line in textwrap.wrap(comment, 114))
            + ("TensorPtr" if is_single else f"std::array<TensorPtr, {len(op.results)}>")
            + f" {call.name}({', '.join([*parameters, f'{op.cpp_class} attributes'])}) {{\n"
            + body(call, "attributes.record()")
            + f'return static_cast<Self*>(this)->add_node("{op.name}", attributes.record(), {{{results}}})'
            + ("[0];\n}\n" if is_single else ";\n}\n")
        )


def mixin_name(family: Family) -> str:
    return family.name.title().replace("_", "") + "Operations"


def header(notice: str, includes: list[str], parts: list[str]) -> str:
    lines = [f"// {notice}", "#pragma once", "", *(f'#include "treadle/{name}.hpp"' for name in includes), ""]
    return "\n".join([*lines, "namespace treadle::graph {", "", *parts, "}  // namespace treadle::graph", ""])


def family_header(family: Family) -> str:
    names = dict.fromkeys(op.cpp_class for op in family.ops if op.cpp_class)
    classes = [attribute_class(name, [op for op in family.ops if op.cpp_class == name]) for name in names]
    members = "\n".join(text for op in family.ops for call in op.cpp_calls for text in methods(op, call))
    mixin = f"template <class Self>\nclass {mixin_name(family)} {{\npublic:\n{members}}};\n"
    return header(family.notice, ["node"], [*classes, mixin])


def files(families: list[Family]) -> dict[str, str]:
    families = [family for family in families if any(op.cpp_calls for op in family.ops)]
    bases = "".join(f"    {mixin_name(family)}<Self>,\n" for family in families)
    index = (
        "template <class... Families>\nclass AllOf : public Families... {};\n\n"
        "class NoOperations {};\n\n"
        "// One line for each family, so that additions merge.\n// clang-format off\n"
        f"template <class Self>\nusing Operations = AllOf<\n{bases}    NoOperations>;\n// clang-format on\n"
    )
    return {f"{FOLDER}/{family.name}.hpp": family_header(family) for family in families} | {
        f"{FOLDER}/all.hpp": header(NOTICE.format(source=""), [f"ops/{f.name}" for f in families], [index])
    }
