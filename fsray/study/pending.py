"""Which of a graph's nodes a run has to do."""

from collections.abc import Collection, Mapping

from fsray.engine.stage import Node
from fsray.store.store import Store


def find_pending(
    nodes: Mapping[str, Node], results: Collection[str], store: Store, reads_bulk: bool = False
) -> tuple[dict[str, Node], list[str]]:
    """The nodes to run, and the keys of those among them that are damaged in the store.

    Whatever follows a pending node is pending too: training again on other hardware gives other
    weights. Checksums cost a full read, so only what the run will open is verified.
    """
    found = store.find_all(nodes)
    pending: dict[str, Node] = {}
    verified: set[tuple[str, bool]] = set()
    damaged: list[str] = []
    while True:
        for key, node in nodes.items():
            parents = {role: parent.key for role, parent in node.parents.items()}
            if (
                key not in found
                or not found[key].manifest.is_whole(node.stage.needed_files)
                or not pending.keys().isdisjoint(parents.values())
                or not found[key].was_made_from(
                    {role: found[each] for role, each in parents.items()}
                )
            ):
                pending[key] = node
        inputs = {parent.key for node in pending.values() for parent in node.parents.values()}
        is_whole = dict.fromkeys(results, reads_bulk) | dict.fromkeys(inputs, True)
        to_verify = [e for e in is_whole if e in found and (e, is_whole[e]) not in verified]
        verified.update(is_whole.items())
        parts = [
            found[e].without(() if is_whole[e] else nodes[e].stage.bulk_files) for e in to_verify
        ]
        intact = store.files.map(store.is_intact, parts)
        newly_damaged = [key for key, is_so in zip(to_verify, intact, strict=True) if not is_so]
        if not newly_damaged:
            return {key: node for key, node in nodes.items() if key in pending}, damaged
        damaged += newly_damaged
        for key in newly_damaged:
            del found[key]
