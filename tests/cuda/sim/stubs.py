"""Prints C stubs for the functions that one of cudarc's modules declares. Takes that module's folder.

A stub returns "not supported", and gives way to a definition. The driver gets none for what CUDA
12.0 lacks, unless cudarc's own wrappers need it to link, and then calling it is a fault.
"""

import pathlib
import re
import sys

module = pathlib.Path(sys.argv[1])
is_driver = module.name == "driver"
wrappers = "".join(path.read_text() for path in module.rglob("*.rs") if path.parent.name != "sys")
linked = set(re.findall(r"sys::(cu\w+)", wrappers))

old, new = set(), set()
declaration = r"^(#\[cfg\(.*\n)?pub unsafe fn ((?:cu|nvrtc)\w+)\("
for versions, name in re.findall(declaration, (module / "sys/mod.rs").read_text(), re.MULTILINE):
    is_new = is_driver and versions and not re.search(r"cuda-(11|12000)", versions)
    (new if is_new else old).add(name)

print("int fault(const char *where, const char *what, int code);")
for name in sorted(old):
    print(f"__attribute__((weak)) int {name}(void) {{ return 801; }}")
for name in sorted((new - old) & linked):
    print(f'int {name}(void) {{ return fault(__func__, "CUDA 12.0 lacks this function", 801); }}')
