"""Unpacks a wheel into a folder, and packs one with a new RECORD."""

import base64
import csv
import hashlib
import io
import shutil
import stat
import zipfile
from pathlib import Path

_DATE = (2020, 1, 1, 0, 0, 0)  # fixed, so that the same files give the same wheel


def unpack(wheel: Path, folder: Path) -> None:
    """Files are laid out as in site-packages. The RECORD and its signatures are left out."""
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                is_program = member.external_attr >> 16 & 0o111
                Path(archive.extract(member, folder)).chmod(0o755 if is_program else 0o644)
    for library in [*folder.glob("*.data/purelib"), *folder.glob("*.data/platlib")]:
        shutil.copytree(library, folder, dirs_exist_ok=True)
        shutil.rmtree(library)
    for record in folder.glob("*.dist-info/RECORD*"):
        record.unlink()


def files_in(folder: Path) -> list[Path]:
    """Relative paths, in order."""
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def pack(folder: Path, wheel: Path) -> None:
    record_name = f"{next(folder.glob('*.dist-info')).name}/RECORD"
    rows = []
    with zipfile.ZipFile(wheel, "w") as archive:

        def add(name: str, data: bytes, mode: int) -> None:
            member = zipfile.ZipInfo(name, _DATE)
            member.external_attr = (stat.S_IFREG | mode) << 16
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)

        for path in sorted(files_in(folder), key=lambda p: p.parts[0].endswith(".dist-info")):
            data = (folder / path).read_bytes()
            add(str(path), data, 0o755 if (folder / path).stat().st_mode & 0o111 else 0o644)
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=")
            rows.append((str(path), f"sha256={digest.decode()}", str(len(data))))
        record = io.StringIO()
        csv.writer(record, lineterminator="\n").writerows([*rows, (record_name, "", "")])
        add(record_name, record.getvalue().encode(), 0o644)
