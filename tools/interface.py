"""Compares the public interface of a build with its record. Any difference fails, and only
additions can be recorded.

The interface is a list of facts, one a line: exported symbols and their signatures, struct layouts
(which include the table's slots), constants, proto fields and RPCs, flags and commands, and the
Python package's names and parameters.
"""

import argparse
import ast
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile
from google.protobuf import descriptor_pb2

ROOT = Path(__file__).resolve().parents[1]
PUBLIC = re.compile(r"gpupool_|clika_rt_", re.IGNORECASE)


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def name_of(entry: Any) -> str:
    name = entry.attributes.get("DW_AT_name")
    return str(name.value.decode()) if name else ""


def type_of(entry: Any) -> str:
    """The type that a DWARF entry refers to, much as C would spell it."""
    if "DW_AT_type" not in entry.attributes:
        return "void"
    target = entry.get_DIE_from_attribute("DW_AT_type")
    match target.tag:
        case "DW_TAG_pointer_type":
            return f"{type_of(target)}*"
        case "DW_TAG_const_type":
            return f"{type_of(target)} const"
        case "DW_TAG_array_type":
            bound = next(target.iter_children()).attributes["DW_AT_upper_bound"]
            return f"{type_of(target)}[{bound.value + 1}]"
        case "DW_TAG_subroutine_type":
            return f"{type_of(target)}({', '.join(map(type_of, target.iter_children()))})"
    return name_of(target)


def struct_facts(struct: Any) -> Iterator[str]:
    members = list(struct.iter_children())
    for member in members:
        offset = member.attributes["DW_AT_data_member_location"].value
        yield f"struct {name_of(struct)} +{offset:04} {name_of(member)}: {type_of(member)}"
    # Callers make the others themselves and do not say how large, so those can never grow.
    if members and name_of(members[0]) != "struct_size" and name_of(struct) != "clika_rt_api":
        yield f"struct {name_of(struct)} has {struct.attributes['DW_AT_byte_size'].value} bytes"


def declaration_facts(entry: Any) -> Iterator[str]:
    if entry.tag == "DW_TAG_enumeration_type":
        for constant in entry.iter_children():
            if PUBLIC.match(name_of(constant)):
                value = constant.attributes["DW_AT_const_value"].value
                yield f"constant {name_of(constant)} = {value}"
    elif PUBLIC.match(name_of(entry)):
        if entry.tag == "DW_TAG_structure_type":
            yield from struct_facts(entry)
        elif entry.tag == "DW_TAG_typedef":
            yield f"typedef {name_of(entry)}: {type_of(entry)}"
        elif entry.tag == "DW_TAG_variable":
            yield f"function {name_of(entry).removesuffix('_')}: {type_of(entry)[:-1]}"


def c_facts(library: Path, include: Path) -> Iterator[str]:
    yield from (
        f"soname {name}" for name in re.findall(r"SONAME\s+(\S+)", output("objdump", "-p", library))
    )
    symbols = re.findall(r" [^A] (\S+)$", output("nm", "-D", "--defined-only", library), re.M)
    yield from (f"symbol {symbol}" for symbol in symbols)

    # Each exported symbol must be declared in the headers, or this does not compile.
    source = "#include <gpupool/clika_rt.h>\n"
    for name in (symbol.split("@")[0] for symbol in symbols):
        source += f"__typeof__({name}) *{name}_;\n"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "all.c"
        path.write_text(source)
        flags = ["-c", "-g", "-fno-eliminate-unused-debug-types", f"-I{include}"]
        output("cc", *flags, path, "-o", path.with_suffix(".o"))
        with path.with_suffix(".o").open("rb") as file:
            dwarf: Any = ELFFile(file).get_dwarf_info()
            for entry in next(dwarf.iter_CUs()).get_top_DIE().iter_children():
                yield from declaration_facts(entry)


def proto_type_facts(parent: str, messages: Iterable[Any], enums: Iterable[Any]) -> Iterator[str]:
    for enum in enums:
        yield from (f"enum {parent}.{enum.name}.{v.name} = {v.number}" for v in enum.value)
    for message in messages:
        name = f"{parent}.{message.name}"
        yield f"message {name}"
        for field in message.field:
            kind = field.type_name[1:] or field.Type.Name(field.type)[5:].lower()
            label = "repeated " if field.label == field.LABEL_REPEATED else ""
            label += "oneof " if field.HasField("oneof_index") else ""
            yield f"field {name}.{field.name} = {field.number}: {label}{kind}"
        yield from proto_type_facts(name, message.nested_type, message.enum_type)


def rpc_message(full_name: str, is_stream: bool) -> str:
    name = full_name.removeprefix(".")
    return f"stream {name}" if is_stream else name


def proto_facts(descriptor_set: Path) -> Iterator[str]:
    for file in descriptor_pb2.FileDescriptorSet.FromString(descriptor_set.read_bytes()).file:
        if not file.package.startswith("gpupool."):
            continue
        yield f"proto {file.name}"
        yield from proto_type_facts(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for rpc in service.method:
                request = rpc_message(rpc.input_type, rpc.client_streaming)
                reply = rpc_message(rpc.output_type, rpc.server_streaming)
                yield f"rpc {file.package}.{service.name}.{rpc.name}: {request} -> {reply}"


def command_facts(programs: Path) -> Iterator[str]:
    commands = re.findall(r"^  ([a-z]+) ", output(programs / "gpupool", "--help"), re.M)
    for program, *words in [
        ["gpupoold"],
        ["gpupool-vault"],
        ["gpupool-dra"],
        ["gpupool"],
        *(["gpupool", name] for name in commands),
    ]:
        text = output(programs / program, *words, "--help")
        for flag in re.findall(r"^  (--[a-z0-9-]+)", text, re.M):
            yield " ".join(["flag", program, *words, flag])


def function_facts(name: str, function: ast.FunctionDef) -> Iterator[str]:
    """Parameters may be added only with defaults, and only after those that have a place."""
    is_property = any(ast.unparse(entry) == "property" for entry in function.decorator_list)
    yield f"python {name}" if is_property else f"python {name}()"
    signature = function.args
    placed = [entry for entry in signature.posonlyargs + signature.args if entry.arg != "self"]
    defaults = [None] * (len(placed) - len(signature.defaults)) + signature.defaults
    parameters = [
        *zip(range(len(placed)), placed, defaults, strict=True),
        *(("*", *pair) for pair in zip(signature.kwonlyargs, signature.kw_defaults, strict=True)),
    ]
    for place, parameter, default in parameters:
        value = f" = {ast.unparse(default)}" if default else ""
        yield f"python {name}({place}: {parameter.arg}{value})"
    if not is_property:
        yield f"python {name}() needs {sum(default is None for *_, default in parameters)}"


def definition_facts(name: str, node: ast.stmt, private: dict[str, ast.stmt]) -> Iterator[str]:
    """A base class that is among the `private` definitions counts as part of its subclass."""
    if isinstance(node, ast.FunctionDef):
        yield from function_facts(name, node)
    elif isinstance(node, ast.ClassDef):
        yield f"python {name}"
        for base in (ast.unparse(each).partition("[")[0] for each in node.bases):
            if base in private:
                yield from definition_facts(name, private[base], private)
            elif not base.startswith("_") and base not in ("abc.ABC", "Generic"):
                yield f"python {name} is a {base}"
        for member, statement in definitions(node.body).items():
            # The library makes the objects, so constructors are not public.
            if not re.fullmatch(r"_[a-z].*|__(init|repr|reduce)__", member):
                yield from definition_facts(f"{name}.{member}", statement, private)
    elif isinstance(node, ast.Assign):
        yield f"python {name} = {ast.unparse(node.value)}"
    else:
        yield f"python {name}"


def definitions(body: list[ast.stmt]) -> dict[str, ast.stmt]:
    found: dict[str, ast.stmt] = {}
    for statement in body:
        match statement:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.AnnAssign(target=ast.Name(id=name))
                | ast.Assign(targets=[ast.Name(id=name)])
            ):
                found[name] = statement
    return found


def python_facts(package: Path) -> Iterator[str]:
    """Read from the source, so that it needs no PyTorch."""
    modules = {
        path: definitions(ast.parse(path.read_text()).body) for path in package.rglob("*.py")
    }
    known = {name: node for module in modules.values() for name, node in module.items()}
    exported: dict[str, list[str]] = {}  # By the module that users import.
    for path, module in modules.items():
        exports = module.get("__all__")
        if isinstance(exports, ast.Assign):
            parts = path.relative_to(package).with_suffix("").parts
            module_name = ".".join(["gpupool", *parts]).removesuffix(".__init__")
            exported[module_name] = ast.literal_eval(exports.value)
    public = {name for names in exported.values() for name in names}
    private = {name: node for name, node in known.items() if name not in public}
    for module_name, names in exported.items():
        for name in names:
            yield from definition_facts(f"{module_name}.{name}", known[name], private)


def facts(build: Path, include: Path) -> set[str]:
    return {
        *c_facts(build / "lib/libgpupool.so", include),
        *proto_facts(build / "generated/gpupool.binpb"),
        *command_facts(build / "bin"),
        *python_facts(build / "python/gpupool"),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--include", type=Path, default=ROOT / "client/include")
    parser.add_argument("--record", type=Path, default=ROOT / "tests/project/interface.txt")
    parser.add_argument("--update", action="store_true", help="add what is new to the record")
    options = parser.parse_args()

    found = facts(options.build, options.include)
    recorded = set(options.record.read_text().splitlines())
    for fact in sorted(recorded - found):
        print(f"changed or removed: {fact}")
    if recorded - found:
        return 1
    if options.update:
        options.record.write_text("".join(f"{fact}\n" for fact in sorted(found)))
        return 0
    for fact in sorted(found - recorded):
        print(f"not yet guarded: {fact}")
    if found - recorded:
        print("run ./run record-interface")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
