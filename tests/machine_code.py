"""Reads the machine code of compiled kernels, for mistakes of ptxas that no report mentions."""

import re
import subprocess
from collections import defaultdict, namedtuple

Instruction = namedtuple("Instruction", "address guard name operands")


def disassemble(nvdisasm, cache_entry, scratch):
    contents = cache_entry.read_bytes()
    scratch.write_bytes(contents[contents.index(b"\x7fELF") :])
    return subprocess.check_output([nvdisasm, "--print-code", "--no-dataflow", scratch], text=True)


def parse(text):
    """The instructions, and for each the indices of those that may run just before it."""
    instructions, labels, before = [], {}, defaultdict(list)
    for line in text.splitlines():
        if found := re.match(r"(\.L_x_\d+):", line):
            labels[found[1]] = len(instructions)
        elif found := re.match(r"\s+/\*(\w+)\*/\s+(@\S+ )?(\w+)\S* ?(.*);", line):
            instructions.append(Instruction(*found.groups()))
    for index, (_, guard, name, operands) in enumerate(instructions):
        if name == "BRA":
            before[labels[re.search(r"\.L_x_\d+", operands)[0]]].append(index)
        if guard or name not in ("BRA", "EXIT") or "," in operands:
            before[index + 1].append(index)
    return instructions, before


def illegal_copies(text):
    """The cp.asyncs whose 64-bit descriptor starts in an odd register, which ptxas may write beside a cache hint."""
    return re.findall(r"LDGSTS.*desc\[UR\d*[13579]\].*", text)


def overwritten_operands(text):
    """The addresses of wgmmas whose operand comes from an ldmatrix on one path, and from a conversion on another.

    Where a wgmma's left operand is loaded before a loop and stays in registers, ptxas may give the same registers to
    another wgmma's operand, which the loop computes. Every pass but the first then multiplies by the wrong matrix.
    """
    instructions, before = parse(text)

    def writers(register, index):
        seen, pending = set(), list(before[index])
        while pending:
            if (earlier := pending.pop()) in seen:
                continue
            seen.add(earlier)
            if instructions[earlier].operands.startswith(f"{register},"):
                yield instructions[earlier].name
            else:
                pending += before[earlier]

    return [
        address
        for index, (address, _, name, operands) in enumerate(instructions)
        if name.endswith("GMMA")
        and (found := re.match(r"R\d+, (R\d+)", operands))
        and {"LDSM", "F2FP"} <= set(writers(found[1], index))
    ]
