"""Static analysis of code objects: whether they belong to a library, and which names they read and assign."""

import dis
import os
import re
import sys
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from types import CodeType, ModuleType
from typing import NamedTuple

from samplecx.paths import PACKAGE_ROOT

_LIBRARY_PREFIXES = (os.path.dirname(os.__file__) + os.sep, f"{PACKAGE_ROOT}{os.sep}")
_INSTALL_DIRECTORIES = {"site-packages", "dist-packages"}
_SUMMARIZED_OPCODES = {
    opcode for name, opcode in dis.opmap.items() if re.fullmatch("(STORE|DELETE)_(GLOBAL|DEREF|ATTR)|IMPORT_NAME", name)
}


def is_library_namespace(namespace: Mapping[str, object]) -> bool:
    """Return True if the module globals `namespace` belong to an installed package, Python itself or samplecx."""
    name = str(namespace.get("__name__"))
    if name == "__main__":
        return False
    if isinstance(file := namespace.get("__file__"), str):
        return is_library_file(file)
    return name.partition(".")[0] in sys.stdlib_module_names


@cache
def is_library_file(file: str) -> bool:
    return file.startswith(_LIBRARY_PREFIXES) or not _INSTALL_DIRECTORIES.isdisjoint(file.split(os.sep))


def is_library_class(cls: type) -> bool:
    module = sys.modules.get(getattr(cls, "__module__", None) or "builtins")
    return module is not None and is_library_namespace(vars(module))


def is_extension_module(module: ModuleType) -> bool:
    return str(vars(module).get("__file__")).endswith((".so", ".pyd"))


class CodeSummary(NamedTuple):
    """The names that a code object, including its nested code objects, may read or assign."""

    names: frozenset[str]  # globals, attributes, and string constants that may be either
    assigned_globals: frozenset[str]
    assigned_cells: frozenset[str]
    assigned_attributes: frozenset[str]  # on objects other than `self`
    imports: frozenset[str]


@lru_cache(maxsize=4096)
def summarize_code(code: CodeType) -> CodeSummary:
    names = {*code.co_names, *(x for x in code.co_consts if isinstance(x, str) and x.isidentifier())}
    targets: dict[str, set[str]] = {"GLOBAL": set(), "DEREF": set(), "ATTR": set(), "NAME": set()}  # by opcode suffix
    if not _SUMMARIZED_OPCODES.isdisjoint(code.co_code[::2]):
        instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
        for index, instruction in enumerate(instructions):
            if instruction.opcode in _SUMMARIZED_OPCODES and not _is_assignment_to_self(instructions, index):
                targets[instruction.opname.partition("_")[2]].add(instruction.argval)
    if not {"setattr", "vars", "__dict__"}.isdisjoint(code.co_names):
        targets["ATTR"] |= names
    if not {"globals", "exec"}.isdisjoint(code.co_names):
        targets["GLOBAL"] |= names
    own = names, targets["GLOBAL"], targets["DEREF"], targets["ATTR"], targets["NAME"]
    nested = [summarize_code(x) for x in code.co_consts if isinstance(x, CodeType)]
    return CodeSummary(*(frozenset().union(*sets) for sets in zip(own, *nested, strict=True)))


def _is_assignment_to_self(instructions: Sequence[dis.Instruction], index: int) -> bool:
    store = instructions[index]
    if not store.opname.endswith("_ATTR"):
        return False
    if instructions[index - 1].opname == "SWAP":  # `x.name += y` starts with: load x, COPY, LOAD_ATTR name
        starts = (i for i in range(index - 1, 0, -1) if instructions[i].opname == "COPY")
        index = next((i for i in starts if instructions[i + 1].argval == store.argval), index)
    load = instructions[index - 1]
    receiver = load.argval[-1] if isinstance(load.argval, tuple) and load.argval else load.argval
    return ("LOAD_FAST" in load.opname or load.opname == "LOAD_DEREF") and receiver == "self"
