"""Generates the modules that know the C interface, so that only the public headers state it."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from abi_module import abi_module
from headers import read_headers
from records_module import records_module


def write(path: Path, lines: Iterable[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("compiler", help="a C compiler, for its preprocessor")
    parser.add_argument("header", type=Path, help="gpupool.h")
    parser.add_argument("package", type=Path, help="the folder that gets the modules")
    options = parser.parse_args()

    headers = read_headers(options.compiler, options.header)
    write(options.package / "_abi.py", abi_module(headers))
    write(options.package / "_records.py", records_module(headers))


if __name__ == "__main__":
    main()
