"""Reads each image's class, split and group from its path, as a pattern like `{group}/{class}/*` says."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import PurePath

from alexnet_cupy.errors import AlexNetError, LayoutError
from alexnet_cupy.pipelines.sources.folders import photos_in
from alexnet_cupy.pipelines.sources.names import ANY_SPLIT, SPLIT_NAMES, split_name
from alexnet_cupy.pipelines.sources.stores import PACKED, SUFFIX, File
from alexnet_cupy.pipelines.sources.table import Flags, ImageTable, Row
from alexnet_cupy.pipelines.sources.tree import Folder, Listing
from alexnet_cupy.text import composed, some

# Of a name that can be cut in several ways, a class takes most, so that none are merged. A group takes least.
_WILDCARDS = {"*": "[^/]*?", "**": ".*", "**/": "(?:[^/]+/)*?", "{class/}": "(?P<class>.+)"}
_WILDCARDS |= {"{class}": "(?P<class>[^/]+)", "{class}*": r"(?P<class>[^/\d]+)[^/]*", "{group}": "(?P<group>[^/]+?)"}
_WILDCARDS |= {"{split}": f"(?P<split>[^/]*?(?i:{ANY_SPLIT})[^/]*?)"}
_TOKEN = re.compile(r"\*\*/?|\{(?P<field>[^{}/]*)/?\}((?<=class\})\*)?|(?P<extension>\.\w+$)|.", re.DOTALL)


class Layout:
    """A pattern and, after each " !", the name of a file or a folder to leave out."""

    def __init__(self, text: str) -> None:
        pattern, *self.left_out = composed(text).replace("\\", "/").split(" !")
        self.names = [SUFFIX.sub("", name) for name in pattern.strip().split("/") if name not in ("", ".")]
        self._pattern = _compiled("/".join(self.names))

    def match(self, path: str) -> re.Match[str] | None:
        return None if any(has_name(path, name) for name in self.left_out) else self._pattern.fullmatch(path)

    def leads_through(self, folder: str) -> bool:
        """Whether an image that matches may lie in this folder."""
        start = self.names[: folder.count("/")]
        return bool(re.search(r"\*\*|/\}", "/".join(start)) or Layout("/".join(start)).match(folder[:-1]))


def read_layout(top: Folder, flags: Flags) -> tuple[ImageTable, list[Folder]]:
    """Returns the rows, and the folders on the way to them, where their tables may lie."""
    layout = Layout(text := str(flags.layout))
    table = ImageTable(text, is_split="{split}" in "/".join(layout.names))
    entered = top.walk(lambda archive: layout.leads_through(path_of(archive, top)))
    folders, others = {folder: path_of(folder, top) for folder in entered}, list[Row]()
    for path, photo in photos_by_path(folders):
        fields = match.groupdict() if (match := layout.match(path)) else {}
        split = named.split if match and (named := split_name(fields.get("split", "train"))) else ""
        if not match or split not in SPLIT_NAMES:
            others.append(Row(photo, None, None))
        elif not (split == "val" and flags.val_fraction):
            table.rows.append(Row(photo, split, fields.get("class"), None if flags.group_by else fields.get("group")))
            if split not in table.chains:
                table.chains[split] = [_folder_of_split(match, photo, folders) if table.is_split else top]
    if "train" not in table.chains:
        paths = sorted(path for path, _ in photos_by_path(folders))
        examples = f"It has paths such as {some(paths[:: len(paths) // 3 + 1])}" if paths else "It holds none"
        raise LayoutError(f"The layout matches no {'training ' * table.is_split}image in {top}. {examples}.")
    for name in layout.left_out:
        if not any(has_name(path, name) for path, _ in photos_by_path(folders)):
            raise AlexNetError(f"No image in {top} has '{name}' in its path, so it cannot be left out. Correct that.")
    table.unused = [inner.path for folder in folders for inner in folder.folders if inner not in folders]
    table.unused += [str(file) for folder in folders for file in folder.files_named(PACKED)]
    table.leave_out(others, "which do not match the layout")
    depth = re.split(r"\*|\{class|\{group", text)[0].count("/")
    return table, [folder for folder, at in folders.items() if at.count("/") <= depth and layout.leads_through(at)]


def has_name(path: str, name: str) -> bool:
    """Whether the file, or any folder above it, has a name that matches."""
    return _compiled(f"**/{name.strip('/ ')}/**").fullmatch(f"{path}/") is not None


def path_of(folder: Folder, top: Folder) -> str:
    """Returns a path such as "train/cat/", or "" for the top. Two folders may have one, as `cat` and `cat.zip` do."""
    return "".join(f"{composed(SUFFIX.sub('', name))}/" for name in PurePath(folder.path).relative_to(top.path).parts)


def photos_by_path(folders: dict[Folder, str]) -> Iterator[tuple[str, File]]:
    return ((at + composed(photo.name), photo) for folder, at in folders.items() for photo in photos_in(folder))


def _folder_of_split(match: re.Match[str], photo: File, folders: dict[Folder, str]) -> Folder:
    """A split that is a part of the file's name gets an empty one."""
    path = match.string[: match.string.find("/", match.end("split")) + 1]
    return next(f for f in folders if folders[f] == path) if path else Folder(str(photo), lambda: Listing({}, []))


@lru_cache(maxsize=256)
def _compiled(pattern: str) -> re.Pattern[str]:
    regex = ""
    for token in _TOKEN.finditer(pattern):
        if "{" in token[0] and token[0] not in _WILDCARDS:
            raise AlexNetError(f"--layout has no {token[0]}. It knows {some(_WILDCARDS, 8)}. Correct it.")
        if f"(?P<{token['field']}>" in regex:  # a second one repeats the value of the first
            regex += f"(?P={token['field']})" + "[^/]*" * token[0].endswith("*")
        else:
            regex += _WILDCARDS.get(token[0]) or f"(?{'i' * bool(token['extension'])}:{re.escape(token[0])})"
    return re.compile(regex, re.DOTALL)
