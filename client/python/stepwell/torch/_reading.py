"""Tells from a frame's bytecode whether a script is at the top of a loop."""

import dis
from types import CodeType, FrameType

Line = tuple[CodeType, int]

_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))


def line_of(frame: FrameType) -> Line:
    return frame.f_code, frame.f_lineno


def heads_a_loop(frame: FrameType) -> bool:
    """Whether `frame` is in a loop's header, or will come to one before it calls anything else."""
    instructions = list(dis.get_instructions(frame.f_code))
    lines = {at: line for start, end, line in frame.f_code.co_lines() for at in range(start, end)}
    headers = set()
    for each in instructions:
        if each.opname == "GET_ITER":
            headers.add(lines[each.offset])
        elif each.opcode in _JUMPS and each.argval < each.offset:
            headers |= {lines[each.offset], lines[each.argval]}
    for each in instructions:
        if each.offset < frame.f_lasti or (line := lines[each.offset]) is None:
            continue
        if line in headers:
            return True
        if line != frame.f_lineno and each.opname.startswith("CALL"):
            break
    return False
