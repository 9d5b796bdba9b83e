"""Reads compiled code: what it does, whatever its layout in the source, and which names it uses."""

import bisect
import dis
import inspect
import itertools
from collections import defaultdict
from types import CodeType
from typing import NamedTuple

from .parts import Parts, Role

Chain = tuple[str, ...]  # the attributes taken from a name: ("b", "c") for `a.b.c`

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_VARIABLES = frozenset(dis.haslocal + dis.hasfree)
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CALLING_FLAGS = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)


def describe_code(code: CodeType) -> Parts:
    """Spells out each operand, since a docstring shifts the table of constants and the jumps with it."""
    instructions = _instructions(code)
    offsets = [instruction.offset for instruction in instructions]
    steps: list[tuple[str, object]] = []
    constants = []
    for instruction in instructions:
        operand: object = instruction.argrepr or instruction.arg
        if instruction.opcode in dis.hasconst:
            constants.append(code.co_consts[instruction.arg or 0])
            operand = None
        elif instruction.opcode in _JUMPS:
            operand = bisect.bisect_left(offsets, instruction.argval)
        steps.append((instruction.opname, operand))
    handlers = [
        ([bisect.bisect_left(offsets, offset) for offset in (start, end, target)], rest)
        for start, end, target, *rest in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    ]
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_varnames
    facts = "code", code.co_name, arguments, code.co_flags & _CALLING_FLAGS, steps, handlers
    return Parts(facts, items=constants, role=Role.CONSTANTS)


class Import(NamedTuple):
    """`import module as variable`, or `from module import member as variable`."""

    module: str  # with a leading dot per relative level
    member: str | None
    variable: str
    binds_top_package: bool = False


class Names:
    """What a function and the code nested in it reach by name."""

    def __init__(self, code: CodeType) -> None:
        self.globals: set[str] = set()
        self.imports: list[Import] = []
        self._chains: defaultdict[str, set[Chain]] = defaultdict(set)
        pending = [code]
        while pending:
            code = pending.pop()
            pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            self._scan(_instructions(code))

    def chains(self, name: str) -> list[Chain]:
        """Each way in which a variable of this name is used; the empty chain is the whole value."""
        return sorted(self._chains.get(name) or [()])

    def _scan(self, instructions: list[dis.Instruction]) -> None:
        for index, instruction in enumerate(instructions):
            operation = instruction.opname
            following = (instructions[later] for later in range(index + 1, len(instructions)))
            if operation in _GLOBAL_LOADS:
                self.globals.add(instruction.argval)
            if operation == "IMPORT_NAME":
                level, members = (earlier.argval for earlier in instructions[index - 2 : index])
                self._add_import("." * level + instruction.argval, members, list(following))
            elif operation in _GLOBAL_LOADS or (
                instruction.opcode in _VARIABLES and "LOAD" in operation and operation != "LOAD_CLOSURE"
            ):
                *others, name = _operands(instruction)
                taken = itertools.takewhile(
                    lambda step: step.opname in ("LOAD_ATTR", "LOAD_METHOD"), following
                )
                self._chains[name].add(tuple(step.argval for step in taken))
                if others and operation.startswith("LOAD"):
                    self._chains[others[0]].add(())
            elif operation == "STORE_GLOBAL":  # other functions may use any part of it
                self._chains[instruction.argval].add(())

    def _add_import(self, module: str, members: Chain | None, following: list[dis.Instruction]) -> None:
        variables = (_operands(step)[0] for step in following if step.opname.startswith("STORE_"))
        if members:
            self.imports += [Import(module, *pair) for pair in zip(members, variables, strict=False)]
        else:
            self.imports.append(Import(module, None, next(variables), following[0].opname != "IMPORT_FROM"))


def _operands(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction can load or store two variables."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    """Leaves out padding, and the docstring and line number that a class body stores."""
    kept: list[dis.Instruction] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_NAME" and instruction.argval in ("__doc__", "__firstlineno__"):
            kept.pop()
        elif instruction.opname not in ("NOP", "EXTENDED_ARG"):
            kept.append(instruction)
    return kept
