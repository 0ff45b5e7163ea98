"""Adds the AlphaFold on the path to the table of known code. See ci/slow/add-version."""

import argparse
import sys
from unittest import mock

from evoformer import _usage
from evoformer.compat.haiku import guard, install
from evoformer.compat.models import known
from tests.alphafolds import specimens
from tests.known_code import key_of, list_rows, save

PROGRAMS = {
    "alphafold": "alphafold",
    "alphafold-colabfold": "alphafold",
    "colabdesign": "colabdesign",
    "alphafold3": "alphafold3",
    "alphafold3-colabfold": "alphafold3",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", help="such as colabdesign==1.1.1")
    parser.add_argument("--check", action="store_true", help="only say whether all of it is known")
    options = parser.parse_args()
    package, _, version = options.release.partition("==")
    if package not in PROGRAMS or not version:
        parser.error(f"give PACKAGE==VERSION, for one of {', '.join(PROGRAMS)}")

    names, rows = specimens.of(PROGRAMS[package])[0], known.load(guard.PATH)
    found = [known.Row(name, own.digest(), True, [], {}) for name, own in install.guards.items()]
    listed = {key_of(row): row for row in rows}
    faults = [f"{row.name} is not known" for row in found if key_of(row) not in listed]
    if faults and not options.check:
        faults = []
        with mock.patch.object(guard, "table", lambda: known.indexed(found)):
            for name in names:
                print(f"Trying {name}", flush=True)
                faults += [
                    f"{name}: {f}" for f in specimens.Trial(PROGRAMS[package], name).faults()
                ]
        faults += [f"{name}: {reason}" for name, reason in _usage.left_alone.items()]
    if faults or not found:
        sys.exit(
            "\n".join(
                [*(faults or ["It has no layer that we replace."]), "The table is as it was."]
            )
        )
    if not options.check:
        list_rows(found, f"{package} {version}", rows, listed)
        save(rows, guard.PATH)
    print(f"{package} {version} is known.")


if __name__ == "__main__":
    main()
