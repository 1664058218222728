"""Which announced block descends from which, in one group and over all of its tiers.

A block that is gone is remembered only while a live child names it, so memory follows the live
blocks. Storing it again gives those children their parent back.
"""

from msgspec import Struct


class _Node(Struct, gc=False):
    stretch: int  # the gap-free stretch that it was first heard of in
    is_live: bool = False
    is_missing: bool = False  # known to be gone; otherwise its store may just have been missed
    parent: int | None = None
    num_children: int = 0
    num_inner_children: int = 0  # those with children of their own
    newest_child: int | None = None


class Lineage:
    def __init__(self) -> None:
        self._nodes: dict[int, _Node] = {}
        self._stretch = 0
        self.cut_branches = 0  # removals that left a subtree behind
        self.superseded_leaves = 0  # removals that left only leaves which a sibling had followed
        self.younger_siblings = 0  # stores beside a leaf, each of which may have taken it over

    def add(self, blocks: list[int], parent: int | None, *, is_complete: bool) -> bool:
        """Take in a chain. Returns whether its parent is known to be missing."""
        nodes, lacks_parent = self._nodes, False
        above = None
        if parent is not None and blocks:
            above = nodes.get(parent) or nodes.setdefault(parent, _Node(self._stretch))
            first = nodes.get(blocks[0])
            if not above.is_live and is_complete:
                above.is_missing = lacks_parent = True
            if first is not None and first.parent is not None:
                self._forget_if_unused(parent, above)
            else:
                self.younger_siblings += above.num_children > above.num_inner_children
        for block in blocks:
            node = nodes.get(block)
            if node is None:
                node = nodes[block] = _Node(self._stretch)
            node.is_live, node.is_missing = True, False
            if above is not None:
                above.newest_child = block
                if node.parent is None:
                    node.parent = parent
                    above.num_inner_children += node.num_children > 0
                    above.num_children += 1
                    if above.num_children == 1 and above.parent is not None:
                        nodes[above.parent].num_inner_children += 1
            parent, above = block, node
        return lacks_parent

    def remove(self, blocks: list[int]) -> int:
        """Take out one event's blocks, in any order. Returns how many children they leave."""
        nodes, num_orphaned = self._nodes, 0
        for block in blocks:
            self._unlink(nodes[block])
        for block in blocks:
            node = nodes[block]
            node.is_live = False
            if not node.num_children:
                del nodes[block]
            elif node.stretch == self._stretch:  # else the children's removal may be in a gap
                node.is_missing = True
                num_orphaned += node.num_children
                self._classify(block, node)
        return num_orphaned

    def lose_track(self) -> None:
        self._stretch += 1

    def clear(self) -> None:
        self._nodes = {}

    def orphans(self) -> set[int]:
        """The live blocks that have an ancestor which is known to be gone."""
        nodes = self._nodes
        verdicts = {block: node.is_missing for block, node in nodes.items() if not node.is_live}
        if not any(verdicts.values()):
            return set()
        for start in nodes:
            path: list[int] = []
            block: int | None = start
            while block is not None and block not in verdicts:
                verdicts[block] = False  # which also ends the walk round a cycle
                path.append(block)
                block = nodes[block].parent
            if block is not None and verdicts[block]:
                verdicts.update(dict.fromkeys(path, True))
        return {block for block, node in nodes.items() if node.is_live and verdicts[block]}

    def _unlink(self, node: _Node) -> None:
        parent, node.parent = node.parent, None
        if parent is not None:
            above = self._nodes[parent]
            above.num_inner_children -= node.num_children > 0
            above.num_children -= 1
            if not above.num_children:
                if above.parent is not None:
                    self._nodes[above.parent].num_inner_children -= 1
                self._forget_if_unused(parent, above)

    def _forget_if_unused(self, block: int, node: _Node) -> None:
        if not (node.is_live or node.num_children):
            del self._nodes[block]

    def _classify(self, block: int, node: _Node) -> None:
        """A leaf that is taken over gets a younger sibling, which is later removed properly."""
        newest = None if node.newest_child is None else self._nodes.get(node.newest_child)
        if node.num_inner_children or (newest is not None and newest.parent == block):
            self.cut_branches += 1
        else:
            self.superseded_leaves += 1
