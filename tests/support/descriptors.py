"""Finds tensor-core instructions that some path reaches with no shared-memory descriptor in their registers.

ptxas can use a descriptor before it is worked out: one that two loops share, or the address of memory that holds tiles
of two widths in turn. This follows the descriptors' upper words, which are constants added to zero, through the uniform
registers of a kernel's machine code.
"""

import re

UPPER_WORD = re.compile(r"(0x[48c]0000|-?0x[37]ffff)[0-9a-f]{3}\b")


def _after(operation, operands, known):
    """The registers that hold an upper word, or as ~number a zero, after an instruction."""
    numbers = [int(n) for n in re.findall(r"\bUR(\d+)", operands)]
    if not operands.startswith("UR") or operands.startswith("URZ"):
        return known
    target, sources = numbers[0], numbers[1:]
    written = {target, target + (".64" in operation or ".WIDE" in operation)}
    rest = known - written - {~n for n in written}
    if operation == "UIADD3.64":
        return rest | ({target + 1} if any(n + 1 in known for n in sources) else set())
    if operation.startswith("R2UR"):  # a copy from a thread's register is trusted
        return rest | {target}
    if not operation.startswith(("UMOV", "UIADD3", "USEL", "ULOP3")):
        return rest
    from_zero = all(~n in known for n in sources)
    if from_zero if UPPER_WORD.search(operands) else known.intersection(sources):
        return rest | {target}
    return rest | {~target} if from_zero and not re.search("0x0*[1-9a-f]", operands) else rest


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
