"""Writes the tables of known code, for the models in torch and those in JAX."""

import json
import re


def list_rows(found, release, rows, by_key):
    for row in found:
        if key_of(row) not in by_key:
            rows.append(by_key.setdefault(key_of(row), row))
        # torch's own layers are of no release of a model.
        if release not in by_key[key_of(row)].releases and not row.name.startswith("torch."):
            by_key[key_of(row)].releases.append(release)


def save(rows, path):
    for row in rows:
        row.releases.sort(key=lambda text: re.sub(r"\d+", lambda n: n[0].zfill(5), text))
    path.write_text("".join(sorted(json.dumps(row._asdict()) + "\n" for row in rows)))


def key_of(row):
    return row.name, row.code, tuple(sorted(row.holds.items()))
