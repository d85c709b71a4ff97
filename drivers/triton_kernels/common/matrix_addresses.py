"""Finds Hopper matrix instructions whose operand in shared memory has no proper address.

ptxas 12.8 has computed such an address in one arm of a branch, and used it in both. The upper word
of an address says how its operand is laid out, and is a constant. So this follows constants through
registers and spills, and reports each instruction that some path reaches without one.
"""

import os
import re
import subprocess
import tempfile

import triton

Constants = dict[int, int]  # by register
FIRST_VECTOR = 64  # the uniform registers are numbered first
FIRST_SPILL = 320  # the words of the stack come last
UNKNOWN = 2**32  # bits from here on stand for values that are not known
SUMS = "UMOV", "UIADD3.X", "UIADD3.64", "MOV", "IMAD.MOV.U32", "IADD3.X", "R2UR"
CARRY = "IMAD.X"  # a sum too, where its product is of zeros
INSTRUCTION_BYTES = 16


def disassembled(cubin: bytes) -> list[str]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        tools = triton.knobs.nvidia
        command = [tools.cuobjdump.path, "-sass", file.name]
        environment = os.environ | {"NVDISASM_PATH": os.path.dirname(tools.nvdisasm.path)}
        text = subprocess.check_output(
            command, text=True, env=environment, stderr=subprocess.STDOUT
        )
    return re.findall(r"^\s+/\*[0-9a-f]+\*/\s+(.*?)\s*;", text, re.MULTILINE)


def _register(operand: str) -> int | None:
    found = re.fullmatch(r"(U?)R(\d+)(\.reuse)?", operand)
    return int(found[2]) + (0 if found[1] else FIRST_VECTOR) if found else None


def _value(operand: str, known: Constants, word: int = 0) -> int | None:
    if operand in ("URZ", "RZ"):
        return 0
    if re.fullmatch(r"-?0x[0-9a-f]+", operand):
        return int(operand, 16) >> 32 * word
    if operand.startswith("-") and word:  # the lower word borrows
        value = _value(operand[1:], known, word)
        return None if value is None else ~value
    register = _register(operand)
    value = None if register is None else known.get(register + word)
    return value if value is not None and value < UNKNOWN else None


def _after_spill(instruction: str, known: Constants) -> Constants | None:
    """None unless it stores registers on the stack, or loads them from there."""
    found = re.match(r"(@\S+ )?(STL|LDL)(\S*) ", instruction)
    place = re.search(r"\[R1(?:\+(0x[0-9a-f]+))?\]", instruction)
    if not found or not place:
        return None
    words = 4 if ".128" in found[3] else 2 if ".64" in found[3] else 1
    spill = FIRST_SPILL + int(place[1] or "0", 16) // 4
    register = _register(instruction[found.end() :].replace(place[0], "").strip(", "))
    source, target = (register, spill) if found[2] == "STL" else (spill, register)
    if target is None:
        return known
    result = {r: x for r, x in known.items() if not target <= r < target + words}
    if source is None or found[1]:
        return result
    return result | {target + i: known[source + i] for i in range(words) if source + i in known}


def _after(instruction: str, known: Constants) -> Constants:
    """A carry out of an address's lower word is taken to be 0."""
    if (spilled := _after_spill(instruction, known)) is not None:
        return spilled
    found = re.match(r"(@\S+ )?(\S+) (?:U?P\w, )?(U?R\d+), (.*)", instruction)
    if not found or (target := _register(found[3])) is None:
        return known
    condition, name = found[1], found[2]
    sources = [x for x in found[4].split(", ") if not re.fullmatch(r"!?U?P\w", x)]
    if name == "ULOP3.LUT" and sources[2:] == ["URZ", "0x3c"] and not condition:
        first, second = map(_register, sources[:2])
        if first is not None and second is not None:  # three exclusive ors swap two registers
            known = {r: UNKNOWN << r for r in (first, second)} | known
            return known | {target: known[first] ^ known[second]}
    wide = ".64" in name or ".WIDE" in name or name == "CS2R"
    last = target + (3 if ".128" in name else wide)
    result = {r: x for r, x in known.items() if not target <= r <= last}
    terms = [_value(source, known, word=wide) for source in sources]
    adds = name in SUMS or (name == CARRY and sources[0] == "RZ")
    if adds and not condition and None not in terms:
        result[target + wide] = sum(filter(None, terms)) % 2**32
    return result


def _successors(code: list[str], at: int) -> list[int]:
    jump = re.search(r"\bBRA\S* (.*?)0x([0-9a-f]+)$", code[at])
    ends = re.match(r"(BRX|EXIT|RET)\b", code[at]) or (jump and not jump[1] and code[at][0] != "@")
    following = [] if ends or at + 1 == len(code) else [at + 1]
    return following + ([int(jump[2], 16) // INSTRUCTION_BYTES] if jump else [])


def unaddressed(code: list[str]) -> list[int]:
    """The numbers of those instructions."""
    before: dict[int, Constants] = {}
    for entry in range(len(code)):  # a partition of the warps is entered through a table
        pending = [] if entry in before else [entry]
        before.setdefault(entry, {})
        while pending:
            at = pending.pop()
            known = _after(code[at], before[at])
            for successor in _successors(code, at):
                old = before.get(successor)
                new = known if old is None else dict(old.items() & known.items())
                if new != old:
                    before[successor] = new
                    pending.append(successor)
    uses = ((at, re.search(r"GMMA.*gdesc\[UR(\d+)\]", line)) for at, line in enumerate(code))
    return [at for at, use in uses if use and not _value(f"UR{int(use[1]) + 3}", before[at])]
