"""Build stand-ins for CANN's libraries, so that the torch_npu wheel imports without a device.

    python placeholders.py FOLDER    # then put FOLDER in LD_LIBRARY_PATH

They satisfy the dynamic linker, report no devices and fail every other call. Needs cc and nm.
"""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

LIBRARIES = ["ascendcl", "hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "atb"]
VENDOR_SYMBOL = re.compile(
    r"acl|rt[A-Z]|Hccl|Msprof|_ZNK?2ge|_ZN3atb(15CreateOperation|5Utils|1[3-6](Create|Destroy))"
)
# Without real answers to these, counting the devices crashes the process.
ANSWERS = {
    "aclrtGetDeviceCount": "int aclrtGetDeviceCount(unsigned *n) { *n = 0; return 0; }",
    "aclGetRecentErrMsg": 'const char *aclGetRecentErrMsg(void) { return "placeholder CANN"; }',
}


def needed_symbols():
    package = Path(find_spec("torch_npu").origin).parent  # found, and not imported
    for library in [*package.glob("lib/*.so"), *package.glob("_C.*.so")]:
        listing = subprocess.check_output(["nm", "-D", "--undefined-only", library], text=True)
        for kind, name in map(str.split, listing.splitlines()):
            if kind == "U" and VENDOR_SYMBOL.match(name):
                yield name


def build(folder):
    bodies = {name: f"long {name}(void) {{ return 1; }}" for name in needed_symbols()} | ANSWERS
    folder.mkdir(parents=True, exist_ok=True)
    for name in LIBRARIES:
        command = ["cc", "-shared", "-fPIC", "-w", "-xc", "-", "-o", folder / f"lib{name}.so"]
        source = "\n".join(bodies.values()) if name == LIBRARIES[0] else ""
        subprocess.run(command, input=source, text=True, check=True)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
