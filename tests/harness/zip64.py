"""Small archives with the records of huge ones."""

import zipfile
from unittest import mock


def rezip(path, compression=zipfile.ZIP_STORED):
    """Stores every size and offset in a ZIP64 field, as they are beyond 4 GB."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with mock.patch("zipfile.ZIP64_LIMIT", 0), zipfile.ZipFile(path, "w", compression) as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)
