"""Narrows a survey to some partitions, and leaves nodes out of it."""

from collections.abc import Iterable
from typing import NamedTuple

from evoformer.audit.policy import listed
from evoformer.errors import EvoformerError
from evoformer.survey import hostlist
from evoformer.survey.model import Node


class Selection(NamedTuple):
    partitions: tuple[str, ...] = ()  # none for all
    excluded: tuple[str, ...] = ()  # ranges of nodes, and partitions

    @property
    def is_whole(self) -> bool:
        return not (self.partitions or self.excluded)

    @property
    def note(self) -> str:
        only = [f"covers only {', '.join(self.partitions)}"] if self.partitions else []
        without = [f"leaves out {', '.join(self.excluded)}"] if self.excluded else []
        return f"This survey {', and '.join(only + without)}."

    def refuse_unknown_names(self, nodes: list[Node]) -> None:
        """A misspelt name would check the very nodes that were to be spared."""
        partitions = {partition for node in nodes for partition in node.partitions}
        for name in self.partitions:
            if name not in partitions:
                known = listed(sorted(partitions), 12) or "none"
                raise EvoformerError(f"there is no partition {name!r}. The listing has: {known}.")
        refuse_unmatched("--exclude", self.excluded, partitions | {node.name for node in nodes})

    def narrow(self, nodes: list[Node]) -> list[Node | None]:
        """Each node with its chosen partitions alone, or None if it is left out."""
        excluded = set(hostlist.expand(",".join(self.excluded)))

        def narrowed(node: Node) -> Node | None:
            if not excluded.isdisjoint((node.name, *node.partitions)):
                return None
            kept = tuple(filter(self.has_partition, node.partitions))
            return node._replace(partitions=kept) if kept or not self.partitions else None

        return list(map(narrowed, nodes))

    def has_partition(self, name: str | None) -> bool:
        return name not in self.excluded and (not self.partitions or name in self.partitions)


def refuse_unmatched(option: str, ranges: Iterable[str], known: set[str]) -> None:
    for text in ranges:
        if known.isdisjoint(hostlist.expand(text)):
            raise EvoformerError(f"{option} names {text!r}, which is not in the survey. Check it.")
