"""What one entry of a scheduler's listing says about some nodes."""

from typing import NamedTuple

SAVE_WITH = "Save the output of `scontrol show nodes`, or of `sinfo -N -o '%N|%P|%T|%G|%f'`."
EVERY_NODE = "ALL"  # as slurm.conf names a partition's nodes, which may be in other files


class Row(NamedTuple):
    """In Slurm's terms, whoever wrote it. A field is empty where the listing does not have it."""

    nodes: str = ""  # a range, such as gpu[01-04]
    partitions: str = ""
    gres: str = ""
    features: str = ""
    state: str = ""
    reason: str = ""
    host: str = ""
    gres_used: str = ""
    cpu: str = ""
    cluster: str = ""
    is_part: bool = False  # a line of gres.conf, which the node's other lines add to

    @property
    def place(self) -> str:
        return self.nodes or (self.partitions and f"partition {self.partitions.rstrip('*')}")


def make_row(fields: dict[str, str]) -> Row:
    """Leaves out what Slurm prints for a field that has no value."""
    kept = {name: value for name, value in fields.items() if value not in ("(null)", "none", "N/A")}
    return Row._make([*(kept.get(name, "") for name in Row._fields[:-1]), False])
