"""Reads the declarations of libgpupool's public headers, with the C preprocessor and pycparser."""

import dataclasses
import re
import subprocess
from pathlib import Path
from typing import Any

from pycparser import c_ast, c_parser

# pycparser cannot read the system's headers, so it is told only that these names are types.
SYSTEM_TYPES = ("FILE", "size_t", "uint8_t", "int32_t", "uint32_t", "int64_t", "uint64_t")


@dataclasses.dataclass(frozen=True)
class Type:
    """A C type without its qualifiers. `const char **` has the name "char" and 2 pointers."""

    name: str
    pointers: int = 0
    array_length: int | None = None

    def target(self) -> "Type":
        return Type(self.name, self.pointers - 1)


@dataclasses.dataclass(frozen=True)
class Function:
    result: Type
    parameters: list[Type]


@dataclasses.dataclass
class Headers:
    """Everything is in the order of its declaration."""

    aliases: dict[str, Type] = dataclasses.field(default_factory=dict)
    enums: list[dict[str, int]] = dataclasses.field(default_factory=list)
    structs: dict[str, dict[str, Type]] = dataclasses.field(default_factory=dict)
    """The members of each struct that is not opaque."""
    opaque_types: set[str] = dataclasses.field(default_factory=lambda: {"FILE"})
    functions: dict[str, Function] = dataclasses.field(default_factory=dict)


def _preprocess(compiler: str, header: Path) -> str:
    """Keeps just the lines that come from the header's own folder."""
    command = [compiler, "-E", "-D__attribute__(x)=", "-x", "c", header.name]
    output = subprocess.check_output(command, cwd=header.parent, text=True)
    own_files = {path.name for path in header.parent.iterdir()}
    lines = [f"typedef int {name};" for name in SYSTEM_TYPES]
    is_own = False
    for line in output.splitlines():
        marker = re.match(r'# \d+ "(?:\./)?(.*)"', line)
        if marker:
            is_own = marker[1] in own_files
        if is_own:
            lines.append(line)
    return "\n".join([*lines, ""])


def _type(node: Any) -> Type:
    match node:
        case c_ast.PtrDecl():
            target = _type(node.type)
            return Type(target.name, target.pointers + 1)
        case c_ast.ArrayDecl():
            return dataclasses.replace(_type(node.type), array_length=int(node.dim.value, 0))
        case c_ast.FuncDecl():
            # A pointer to a function is passed like any other address.
            return Type("void")
        case c_ast.TypeDecl(type=c_ast.IdentifierType(names=names)):
            return Type(" ".join(names))
    raise SystemExit(f"{node.coord}: the Python bindings have no rule for this type")


def _members(struct: Any) -> dict[str, Type]:
    if any(member.bitsize for member in struct.decls):
        raise SystemExit(f"{struct.coord}: the Python bindings have no rule for bit fields")
    return {member.name: _type(member.type) for member in struct.decls}


def _function(node: Any) -> Function:
    parameters = [_type(parameter.type) for parameter in node.args.params]
    return Function(_type(node.type), [kind for kind in parameters if kind != Type("void")])


def read_headers(compiler: str, header: Path) -> Headers:
    headers = Headers()
    for node in c_parser.CParser().parse(_preprocess(compiler, header)).ext[len(SYSTEM_TYPES) :]:
        match node:
            case c_ast.Typedef(type=c_ast.TypeDecl(type=c_ast.Struct() as struct)):
                if struct.decls:
                    headers.structs[node.name] = _members(struct)
                else:
                    headers.opaque_types.add(node.name)
            case c_ast.Typedef():
                headers.aliases[node.name] = _type(node.type)
            case c_ast.Decl(type=c_ast.Enum(values=values)):
                constants = values.enumerators
                headers.enums.append({one.name: int(one.value.value, 0) for one in constants})
            case c_ast.Decl(type=c_ast.FuncDecl()):
                headers.functions[node.name] = _function(node.type)
            case _:
                raise SystemExit(f"{node.coord}: the Python bindings have no rule for this")
    return headers
