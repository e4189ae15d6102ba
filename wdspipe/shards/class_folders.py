"""A folder with a folder of images for each class, read in place. Each class is one shard."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from urllib.parse import unquote

from xxhash import xxh3_64_hexdigest

from wdspipe import limits
from wdspipe.errors import NotFoundError, StorageError
from wdspipe.shards.manifest import CONVERSION
from wdspipe.shards.members import IMAGE_SUFFIXES, safe_key
from wdspipe.shards.shard import READ_FAILED, Damage, Members, RawSample, Shard, Wanted
from wdspipe.shards.stamps import Stamp
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.threads import map_in_threads

logger = logging.getLogger("wdspipe")

SPLIT_NAME = re.compile(
    r"((seg|data|images?|imgs?)[-_ ])?(train(ing)?|val(id(ation)?)?|test(ing)?|eval|dev)"
    r"([-_ ]?(set|data|images?|imgs?))?[-_ ]?\d*",
    re.IGNORECASE,
)
_NEVER_A_CLASS = re.compile(
    r"(jpeg)?images|imgs|image_\d|annotations?|labels|ground[-_ ]?truth|segmentation(class|object)", re.IGNORECASE
)
_HARDLY_A_CLASS = re.compile(
    r"(image|img|photos?|pictures?|pics|data|dataset|raw|originals?|resized|thumb(nail)?s|masks?|gt|jpe?g|png|dcim"
    r"|downloads?|screenshots|export|output|new folder|untitled folder)([-_ ]?\(?\d+\)?)?"
    r"|(batch|part|shard|chunk|fold|folder|set|vg_100k)([-_ ]?\d+)?"
    r"|\d{3}(canon|nikon|apple|msdcf|gopro|media|_pana|_fuji)|(19|20)\d\d[-_.]\d\d([-_.]\d\d.*)?",
    re.IGNORECASE,
)
"""Such a name may be one class among others, as `mask` or `train` may, but not most of them."""
_FILE_SUFFIXES = tuple(f".{suffix}" for suffix in (*IMAGE_SUFFIXES, "jpe", "jfif", "mpo", "jp2"))
_LITTER = ("__MACOSX", "@eaDir", "lost+found", "Thumbs.db", "desktop.ini")
_REMOTE_THREADS = 8


class ClassShard(Shard):
    """The images of one class. A key is the class, a slash, and the file's name without its suffix."""

    def __init__(self, url: str, storage: Storage, names: Mapping[str, int], classes: list[str], label: int) -> None:
        """`names` has the files' sizes, where a store has listed them."""
        import numpy as np

        super().__init__(url, storage)
        self.classes = classes
        self._class, self._label = classes[label], b"%d" % label
        # One array and not a list: a million strings would be copied into every forked worker as it reads them.
        self._names = np.array(sorted(map(os.fsencode, names)))
        self._sizes = None if urls.is_local(url) else np.array([names[self._name(at)] for at in range(len(names))])
        self.count, self.indexed = len(names), True
        self.fields = {**Counter(map(_suffix, names)), "cls": len(names)}

    @property
    def group_samples(self) -> int:
        return 1  # Every file is a request of its own anyway.

    def position_of(self, key: str) -> int | None:
        folder, _, stem = key.partition("/")
        if folder != safe_key(self._class):
            return None
        first = int(self._names.searchsorted(os.fsencode(unquote(stem, errors="surrogateescape") + ".")))
        return next((at for at in range(first, len(self._names)) if self._key(self._name(at)) == key), None)

    def sizes(self, positions: Sequence[int]) -> list[int]:
        if self._sizes is None:
            return [_size_of(f"{self.url}/{self._name(position)}") for position in positions]
        return [int(self._sizes[position]) for position in positions]

    def check_pinned(self) -> None:
        """Its files are read by name, so none can take another's position."""

    def _look(self) -> Stamp:
        """The files' names, and the first one's size, since other sets may number their files alike."""
        facts = ascii((self._class, self.sizes([0]))).encode() + self._names.tobytes()
        return Stamp(None, None, None, head=xxh3_64_hexdigest(facts))

    def _scan(self, wanted: Wanted, members: Members) -> Iterator[tuple[int, RawSample | Damage | None]]:
        for position in range(len(self._names)):
            yield position, self._sample(position) if wanted(position) else None

    def _take(self, positions: Sequence[int], members: Members) -> list[RawSample | Damage]:
        return map_in_threads(self._sample, positions, 1 if urls.is_local(self.url) else _REMOTE_THREADS)

    def _name(self, position: int) -> str:
        return os.fsdecode(bytes(self._names[position]))

    def _key(self, name: str) -> str:
        return "/".join(map(safe_key, [self._class, *name.rpartition(".")[0].split("/")]))

    def _sample(self, position: int) -> RawSample | Damage:
        name = self._name(position)
        url, key = urls.join(self.url, name), self._key(name)
        try:
            if self._sizes is None and _size_of(url) > limits.MEMBER_BYTES.value:
                return Damage(self.label, "member too large", f"{name} is past {limits.MEMBER_BYTES}", key=key)
            with self.storage.open(url) as file:
                return {"__key__": key, "__url__": self.label, _suffix(name): file.read(), "cls": self._label}
        except StorageError as error:
            self.failure(error)  # It raises unless the file may be skipped.
            reason = "missing file" if isinstance(error, NotFoundError) else READ_FAILED
            return Damage(self.label, reason, str(error), key=key)


def class_shards(folder: str, storage: Storage) -> list[Shard]:
    """Labels number the sorted folders that hold images, here or in a split beside this one.

    Nothing comes of a folder with images of its own, or whose folders are no classes.
    """
    images: dict[str, dict[str, int]] = defaultdict(dict)
    for path, size in _files(folder, storage):
        name, slash, rest = path.partition("/")
        if is_image_name(path):
            if not slash:
                return []
            images[name][rest] = size
    classes = sorted(images)
    if not are_classes(classes):
        return []
    if urls.is_local(folder):
        classes = sorted(
            {*classes, *(name.partition("/")[0] for name in images_of_other_splits(folder, classes, is_image_name))}
        )
        inner = [entry.name for entry in os.scandir(folder) if entry.is_dir() and is_visible(entry.name)]
        if empty := sorted(set(inner).difference(classes)):
            logger.warning("%s: folders without images get no label: %s", folder, ", ".join(empty[:5]))
    return [
        ClassShard(urls.join(folder, name), storage, images[name], classes, label)
        for label, name in enumerate(classes)
        if name in images
    ]


def images_of_other_splits(folder: str, classes: Collection[str], counts: Callable[[str], bool]) -> list[str]:
    """For a local split such as `val`: an image of each class in the splits beside it that share some class with it.

    `counts` tells such a file by its name.
    """
    parent, own = os.path.split(os.path.abspath(folder))
    others = os.listdir(parent) if SPLIT_NAME.fullmatch(own) and os.access(parent, os.R_OK) else []
    found: list[str] = []
    for split in (f"{parent}/{name}" for name in others if name != own and SPLIT_NAME.fullmatch(name)):
        inner = list(filter(is_visible, os.listdir(split))) if os.path.isdir(split) else []
        for name in inner if any(name in classes for name in inner) else ():  # A test split may have no classes.
            files = walk_files(f"{split}/{name}") if os.path.isdir(f"{split}/{name}") else ()
            found += islice((f"{name}/{at}{file}" for at, names in files for file in filter(counts, names)), 1)
    return found


def are_classes(names: Collection[str]) -> bool:
    """Whether folders of images with these names can be classes."""
    doubtful = sum(bool(SPLIT_NAME.fullmatch(name) or _HARDLY_A_CLASS.fullmatch(name)) for name in names)
    return len(names) > 1 and 2 * doubtful <= len(names) and not any(map(_NEVER_A_CLASS.fullmatch, names))


def class_level(images: Iterable[str]) -> int | None:
    """How deep the class folders lie in these paths, below splits and folders that wrap everything. None for none."""
    folders = [folder.split("/") for folder in {image.rpartition("/")[0] for image in images}]
    for level in range(0 if [""] in folders else min(map(len, folders), default=0)):
        names = {folder[level] for folder in folders}
        if are_classes(names):
            return level
        if len(names) > 1 and not all(map(SPLIT_NAME.fullmatch, names)):
            break
    return None


def _suffix(name: str) -> str:
    """The member that an image file becomes. Readers tell the format by content, and look only for known suffixes."""
    suffix = name.rpartition(".")[2].lower()
    return suffix if suffix in IMAGE_SUFFIXES else "jpg"


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _LITTER


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_FILE_SUFFIXES)


def walk_files(root: str | os.PathLike[str]) -> Iterator[tuple[str, list[str]]]:
    """Each folder as a prefix such as `a/b/`, with its files, in sorted order.

    Hidden files, what operating systems leave behind, and the outputs of conversions are passed over. Links are
    followed, but each folder is visited once.
    """
    top = os.fspath(root)

    def refuse(error: OSError) -> None:
        raise StorageError(f"{error.filename} cannot be listed: {error.strerror}")

    seen = set()
    for folder, folders, files in os.walk(top, onerror=refuse, followlinks=True):
        is_output = folder != top and os.path.exists(f"{folder}/{CONVERSION}")
        if (real := os.path.realpath(folder)) in seen or is_output:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(is_visible, folders))
        prefix = folder.removeprefix(top).lstrip("/")
        yield prefix and prefix + "/", sorted(filter(is_visible, files))


def _files(folder: str, storage: Storage) -> Iterator[tuple[str, int]]:
    """Paths within the folder, with their sizes if it lies in a store."""
    if urls.is_local(folder):
        return ((prefix + name, 0) for prefix, names in walk_files(folder) for name in names)
    listing, start = storage.remote.glob(urls.join(folder, "**")), urls.join(folder, "")
    files = ((url.removeprefix(start), size) for url, size in listing.items())
    return (file for file in files if all(map(is_visible, file[0].split("/"))))


def _size_of(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:  # Reading it says why.
        return 0
