"""A zip's directory in about 100 bytes a member, where `zipfile` would keep 600."""

import marshal
from array import array
from collections.abc import Iterator
from operator import attrgetter
from typing import Any
from zipfile import ZipFile, ZipInfo

_FIELDS = (
    *("filename", "orig_filename", "header_offset"),
    *("file_size", "compress_size", "compress_type", "flag_bits", "CRC"),
)
_values = attrgetter(*_FIELDS)


class _Table:
    """It stands in for both `ZipFile.filelist` and `ZipFile.NameToInfo`, and looks empty to their owner."""

    def __init__(self) -> None:
        self._rows, self._ends = bytearray(), array("q", [0])

    def append(self, info: ZipInfo) -> None:
        self._rows += marshal.dumps(_values(info))
        self._ends.append(len(self._rows))

    def __setitem__(self, name: str, info: ZipInfo) -> None:
        """Members are found by their position."""

    def __iter__(self) -> Iterator[ZipInfo]:
        return iter(())

    __reversed__ = __iter__

    def count(self) -> int:
        return len(self._ends) - 1

    def member(self, position: int) -> ZipInfo:
        info, row = ZipInfo(), self._rows[self._ends[position] : self._ends[position + 1]]
        for field, value in zip(_FIELDS, marshal.loads(row), strict=True):
            setattr(info, field, value)
        return info


class LeanZipFile(ZipFile):
    """For reading, by `open(table.member(position))`. `zipfile` still does all the parsing."""

    def __init__(self, path: str) -> None:
        self.table = _Table()
        super().__init__(path)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, self.table if name in ("filelist", "NameToInfo") else value)
