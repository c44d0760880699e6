"""Finds tensor-core instructions that some path reaches with no shared-memory descriptor in their registers.

ptxas can reuse a descriptor that only another loop worked out. This follows the descriptors' upper words, which are
constants, through the uniform registers of a kernel's machine code.
"""

import re

UPPER_WORD = re.compile(r"-?0x[48][0-9a-f]{7}\b")


def _after(operation, operands, known):
    """The registers that hold an upper word after an instruction. A copy from a thread's register is trusted."""
    numbers = [int(n) for n in re.findall(r"\bUR(\d+)", operands)]
    if not operands.startswith("UR") or operands.startswith("URZ"):
        return known
    target, sources = numbers[0], numbers[1:]
    if operation == "UIADD3.64":
        return known - {target, target + 1} | ({target + 1} if any(n + 1 in known for n in sources) else set())
    copies = operation.startswith(("UMOV", "UIADD3", "USEL", "ULOP3"))
    if operation.startswith("R2UR") or (copies and (UPPER_WORD.search(operands) or known.intersection(sources))):
        return known | {target}
    return known - {target, target + (".64" in operation or ".WIDE" in operation)}


def unset_descriptors(sass):
    """Their addresses."""
    code = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?(\S+) ?(.*?) ?;", sass)
    index = {int(address, 16): i for i, (address, *_) in enumerate(code)}
    # A jump through a table starts a warp's role, which inherits nothing.
    states = {i: frozenset() for i in range(len(code)) if i == 0 or code[i][2].startswith("USETMAXREG")}
    pending = list(states)
    while pending:
        i = pending.pop()
        _, guard, operation, operands = code[i]
        known = _after(operation, operands, states[i])
        ends = operation.startswith(("BRA", "BRX", "EXIT")) and not guard and "," not in operands
        following = [] if ends or i + 1 == len(code) else [i + 1]
        if operation.startswith("BRA"):
            following.append(index[int(operands.split()[-1], 16)])
        for j in following:
            if j not in states or not states[j] <= known:
                states[j] = states.get(j, known) & known
                pending.append(j)
    unset = []
    for i, (address, _, operation, operands) in enumerate(code):
        if operation.startswith("HGMMA") and i in states:
            first = int(re.search(r"gdesc\[UR(\d+)", operands)[1])
            both_in_memory = operands.split(", ")[1].startswith("gdesc")
            if not {first + 3, first + (1 if both_in_memory else 3)} <= states[i]:
                unset.append(address)
    return unset
