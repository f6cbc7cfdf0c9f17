"""Follows every path through a Hopper kernel's machine code (SASS), to find register faults that no simulator sees."""

import re
from collections.abc import Iterator
from typing import NamedTuple

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([\w.]+)([^;]*);")
REGISTER = re.compile(r"(?<![A-Z])R(\d+)(\.64)?")
WARPGROUP, REGISTER_FILE = 128, 65536


class Instruction(NamedTuple):
    address: int
    predicated: bool
    name: str
    operands: list[str]


class Group(NamedTuple):
    """The registers of some wgmmas that have been issued and not waited for."""

    accumulators: frozenset[int] = frozenset()
    fragments: frozenset[int] = frozenset()


class State(NamedTuple):
    budget: int
    groups: tuple[Group, ...] = (Group(),)  # oldest first; the last is not committed yet


def parse(code: str) -> list[Instruction]:
    return [
        Instruction(int(address, 16), bool(guard), name, [operand.strip() for operand in operands.split(",")])
        for address, guard, name, operands in INSTRUCTION.findall(code)
    ]


def registers_in(operand: str, count: int = 1) -> set[int]:
    """The registers that an operand covers: `count` of them, except in an address, where .64 marks a pair."""
    found = REGISTER.findall(operand)
    return {int(first) + i for first, pair in found for i in range(2 if pair else 1 if "[" in operand else count)}


def wgmma_group(instruction: Instruction) -> Group:
    columns = int(instruction.name.split("x")[1])
    return Group(
        frozenset(registers_in(instruction.operands[0], columns // 2)),
        frozenset(registers_in(instruction.operands[1], 4)),
    )


def registers_of(instruction: Instruction) -> tuple[set[int], set[int]]:
    """The registers that the instruction writes, and all those that it names."""
    if instruction.name.startswith(("HGMMA", "QGMMA")):
        group = wgmma_group(instruction)
        return set(group.accumulators), set(group.accumulators | group.fragments)
    parts = instruction.name.split(".")
    count = 4 if {"128", "4"} & {*parts} else 2 if {"64", "2"} & {*parts} or parts == ["CS2R"] else 1
    operands = [operand for operand in instruction.operands if not re.fullmatch(r"!?U?P\w", operand)] or [""]
    written = set() if "[" in operands[0] else registers_in(operands[0], 2 if "WIDE" in parts else count)
    return written, written.union(*(registers_in(operand, count) for operand in operands))


def state_after(instruction: Instruction, state: State) -> State:
    if instruction.name.startswith("USETMAXREG"):
        return state._replace(budget=int(instruction.operands[-1], 16))
    *committed, last = state.groups
    if instruction.name.startswith("WARPGROUP.DEPBAR"):
        pending = int(instruction.operands[-1], 16)
        return state._replace(groups=(*(committed[-pending:] if pending else []), last))
    if not instruction.name.startswith(("HGMMA", "QGMMA")):
        return state
    new = wgmma_group(instruction)
    last = Group(last.accumulators | new.accumulators, last.fragments | new.fragments)
    if instruction.operands[-1] != "gsb0":
        return state._replace(groups=(*committed, last))
    return state._replace(groups=(*(group for group in committed if group != last), last, Group()))


def faults_at(instruction: Instruction, state: State) -> Iterator[str]:
    written, named = registers_of(instruction)
    if named and max(named) >= state.budget:
        yield f"uses R{max(named)} with a budget of {state.budget} registers"
    for group in state.groups:
        if not instruction.name.startswith(("HGMMA", "QGMMA")) and (touched := named & group.accumulators):
            yield f"touches R{min(touched)}, an accumulator in flight"
        if touched := written & group.fragments:
            yield f"writes R{min(touched)}, an A fragment in flight"


def check_paths(code: str, registers: int) -> list[str]:
    """The faults on any path through the code. Each thread starts with `registers` registers."""
    program = parse(code)
    index = {instruction.address: i for i, instruction in enumerate(program)}
    faults, seen, pending_states = {}, set(), [(0, State(registers))]
    while pending_states:
        if (place := pending_states.pop()) in seen or place[0] == len(program):
            continue
        seen.add(place)
        instruction, state = program[place[0]], place[1]
        kind = instruction.name.split(".")[0]
        found = ["jumps where this check cannot follow"] if kind == "BRX" else faults_at(instruction, state)
        for fault in found:
            faults[instruction.address] = f"{instruction.name} at {instruction.address:#x} {fault}"
        state = state_after(instruction, state)
        if kind in ("BRA", "CALL"):
            pending_states.append((index[int(instruction.operands[-1], 16)], state))
        may_go_on = instruction.predicated or (kind == "BRA" and len(instruction.operands) > 1)
        if kind not in ("BRA", "BRX", "EXIT", "RET") or may_go_on:
            pending_states.append((place[0] + 1, state))
    return [faults[address] for address in sorted(faults)]


def check_budgets(code: str, registers: int, threads: int) -> list[str]:
    """One warpgroup releases registers and the others take them. A setmaxnreg that asks for more would hang."""
    asked = {
        instruction.name.split(".")[1]: int(instruction.operands[-1], 16)
        for instruction in parse(code)
        if instruction.name.startswith("USETMAXREG")
    }
    warpgroups = threads // WARPGROUP
    total = asked.get("DEALLOC", registers) + (warpgroups - 1) * asked.get("TRY_ALLOC", registers)
    return [f"asks for {total} registers of {warpgroups * registers}"] if total > warpgroups * registers else []


def resident_blocks(threads: int, registers: int, shared_bytes: int) -> int:
    """The blocks that fit on an H100's SM, which has four register files and gives a warp registers 256 at a time."""
    warps = -(-threads // 32)
    by_registers = REGISTER_FILE // 4 // (-(-registers // 8) * 256) * 4 // warps
    return min(32, 64 // warps, by_registers, (228 << 10) // (shared_bytes + 1024))
