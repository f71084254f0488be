"""Counting from the text of a compiled program."""

import math
import re

from ema_jax._devices.first_step import FIRST_STEP

_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_COLLECTIVE = re.compile(r"(all-\w+|all-to-all|collective-permute|reduce-scatter)(-start)?")


class Program:
    """Each computation's instructions, as (name, type, operation, operands, attributes)."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[tuple[str, ...]]] = {}
        name = ""
        for line in text.splitlines():
            if line.startswith(("%", "ENTRY")):
                name = line.split()[0]
            elif match := _INSTRUCTION.match(line):
                self.computations.setdefault(name, []).append(match.groups(""))

    def collectives(self) -> int:
        operations = (each[2] for body in self.computations.values() for each in body)
        return sum(bool(_COLLECTIVE.fullmatch(operation)) for operation in operations)

    def traffic(self, taken: bool, computation: str = "ENTRY") -> int:
        """Bytes that kernels read and write, with each branch and loop taken once or not at all."""
        instructions, total = self.computations[computation], 0
        sizes = {name: _bytes(kind) for name, kind, *_ in instructions}
        for name, _, operation, operands, attributes in instructions:
            if operation in ("conditional", "while") and FIRST_STEP in attributes:
                continue  # It is taken once in a run.
            if operation == "conditional":
                branches = re.findall(r"branch_computations=\{(.*?)\}", attributes)[0]
                total += self.traffic(taken, branches.split(", ")[taken])
            elif operation == "while":
                body = re.findall(r"body=([^,\s]+)", attributes)[0]
                total += self.traffic(taken, body) if taken else 0
            elif operation not in _FREE and not operation.endswith("-done"):
                total += sum(sizes[each] for each in (name, *re.findall(r"%[^,\s]+", operands)))
        return total


def _bytes(kind: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(int(n) for n in shape.split(",") if n)
        for bits, shape in _ARRAY.findall(kind)
    )
