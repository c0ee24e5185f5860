"""Refuses a GBNF grammar that would stall or crash llama.cpp, whose one loop serves every request.

llama.cpp keeps a stack for each way in which the reply so far can be parsed, and tries each stack
on every token. An ambiguous grammar can double their number with each character. So this module
runs the same stack machine over many short replies. That is a search, and not a proof.
"""

import re
import string
import sys
from collections import deque
from collections.abc import Iterable
from functools import cache
from itertools import chain

from llguidance import gbnf_to_lark as gbnf

MAX_STACKS, MAX_REPETITIONS = 512, 1000
_MAX_EXPANDED_CHARACTERS = 1_000_000  # llama.cpp copies whatever is repeated.
_MAX_STATES, _FRAMES_COMPARED, _MAX_ALPHABET = 2000, 3, 400
# llama-server exits when a grammar allows no token.
NO_CHARACTER = "it needs a character that no reply can have, such as NUL"

_Frame = tuple[int, int]  # A node's index, and how far it has got.
_Stack = tuple[_Frame, ...]


def require_within_limits(source: str) -> None:
    """Raise a ValueError unless the grammar is valid GBNF that llama.cpp can afford."""
    try:
        rules = gbnf.GrammarParser().parse(source)
    except (gbnf.GbnfToLarkError, IndexError) as error:
        raise ValueError(f"it is not valid GBNF: {error}") from None
    machine = _StackMachine(rules, source)
    queue = deque([machine.expand([((machine.rule("root"), 0),)])])
    seen: set[tuple[int, frozenset[_Stack]]] = set()
    while queue and len(seen) < _MAX_STATES:
        stacks = queue.popleft()
        state = len(stacks), frozenset(stack[-_FRAMES_COMPARED:] for stack in stacks)
        if state not in seen:
            seen.add(state)
            queue.extend(machine.successors(stacks))


class _StackMachine:
    def __init__(self, rules: dict[str, gbnf.RuleNode], source: str) -> None:
        self._alphabet = list(dict.fromkeys(string.printable + source.replace("\0", "")))[
            :_MAX_ALPHABET
        ]
        self._nodes: list[gbnf.ASTNode] = []
        self._children: dict[int, list[int]] = {}
        self._expanded_characters = 0
        self._characters = cache(self._matching_characters)
        self._rules = {name: self._add(rule.alternatives) for name, rule in rules.items()}
        for index, node in enumerate(self._nodes):
            if isinstance(node, gbnf.RuleRefNode):
                self._children[index] = [self.rule(node.name)]
            elif isinstance(node, gbnf.RegexNode):
                self._characters(str(node))  # This raises for one that the search may not reach.

    def rule(self, name: str) -> int:
        if name not in self._rules:
            raise ValueError(f"it has no rule '{name}'")
        return self._rules[name]

    def expand(self, stacks: Iterable[_Stack]) -> list[_Stack]:
        """Return the stacks that follow from these, and that wait for a character."""
        pending, seen, waiting = list(stacks), set[_Stack](), []
        while pending:
            if not (stack := pending.pop()) or stack in seen:
                continue
            seen.add(stack)
            if isinstance(self._nodes[stack[-1][0]], gbnf.RegexNode):
                waiting.append(stack)
            else:
                pending += [stack[:-1] + frames for frames in self._replacements(stack[-1])]
            if len(waiting) > MAX_STACKS or len(seen) > 20 * MAX_STACKS:
                raise ValueError(
                    f"it is left-recursive, or has over {MAX_STACKS} ways to go on at one point"
                )
        return waiting

    def successors(self, stacks: list[_Stack]) -> Iterable[list[_Stack]]:
        """Yield the stacks after each next character that makes a difference."""
        accepting: dict[str, list[_Stack]] = {}
        for stack in stacks:
            for character in self._characters(str(self._nodes[stack[-1][0]])):
                accepting.setdefault(character, []).append(stack[:-1])
        return map(self.expand, dict.fromkeys(map(tuple, accepting.values())))

    def _replacements(self, frame: _Frame) -> list[_Stack]:
        index, done = frame
        node, children = self._nodes[index], self._children[index]
        if isinstance(node, gbnf.RepetitionNode):
            # To reach what follows sooner, any minimum counts as one.
            may_stop: list[_Stack] = [()] if done or not node.min_times else []
            if done == node.max_times:
                return may_stop
            return [*may_stop, ((index, done + 1 if node.max_times else 1), (children[0], 0))]
        if isinstance(node, gbnf.SequenceNode):
            rest = ((index, done + 1),) if done + 1 < len(children) else ()
            return [(*rest, (children[done], 0))] if children else [()]
        return [((child, 0),) for child in children]

    def _add(self, node: gbnf.ASTNode) -> int:
        if isinstance(node, gbnf.LiteralNode):
            units = re.findall(r"\\x..|\\.|.", node.value, re.DOTALL)
            patterns = (unit if unit[0] == "\\" else re.escape(unit) for unit in units)
            node = gbnf.SequenceNode([gbnf.RegexNode(pattern) for pattern in patterns])
        if isinstance(node, gbnf.RepetitionNode):
            times = max(node.min_times, node.max_times or 0)
            self._expanded_characters += times * len(str(node.node))
            if times > MAX_REPETITIONS or self._expanded_characters > _MAX_EXPANDED_CHARACTERS:
                raise ValueError(f"it repeats too much; a count may be {MAX_REPETITIONS:,} at most")
            if node.max_times is not None and node.max_times < node.min_times:
                raise ValueError("a repetition's minimum is over its maximum")
        self._nodes.append(node)
        index = len(self._nodes) - 1
        self._children[index] = [self._add(child) for child in node.children()]
        return index

    def _matching_characters(self, terminal: str) -> list[str]:
        try:
            pattern = re.compile(terminal[1:-1], re.DOTALL)  # It is written between slashes.
        except re.error as error:
            raise ValueError(f"it has an invalid character class: {error}") from None
        if matching := list(filter(pattern.fullmatch, self._alphabet)):
            return matching
        if not (match := pattern.search(_writable_characters())):
            raise ValueError(NO_CHARACTER)
        return [match[0]]


@cache
def _writable_characters() -> str:
    return "".join(map(chr, chain(range(1, 0xD800), range(0xE000, sys.maxunicode + 1))))
