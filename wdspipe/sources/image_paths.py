"""From the names in annotation files to image files, without leaving the image folders."""

import errno
import os
import posixpath
import re
import stat
import unicodedata
import uuid
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from wdspipe import limits
from wdspipe.errors import BadSample
from wdspipe.shards.class_folders import is_image_name
from wdspipe.shards.members import SOUND_SUFFIXES, VIDEO_SUFFIXES, is_video_name
from wdspipe.sources.base import Options, Source, folders_named
from wdspipe.sources.parsing.text_files import ENCODING_HINT

UNREADABLE_IMAGES = tuple(
    ".heic .heif .jxl .svg .psd .dcm .exr .hdr .tga .ico .raw .dng .cr2 .cr3 .nef .arw .orf .raf .rw2".split()
)
"""Suffixes of images that a folder's listing passes over."""
UNREADABLE_MEDIA = (*UNREADABLE_IMAGES, *(f".{suffix}" for suffix in VIDEO_SUFFIXES + SOUND_SUFFIXES))

_USUAL_FOLDERS = (
    "images imgs img photos videos JPEGImages flickr30k-images flickr30k_images Flicker8k_Dataset "
    "VG_100K VG_100K_2 train2017 val2017 test2017 train2014 val2014 test2014"
).split()
_FAULTS_OF_THE_PATH = (errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ENXIO)
_URL = re.compile(r"\s*(https?|ftp)://", re.IGNORECASE)
_WINDOWS_ROOT = re.compile(r"[A-Za-z]:/|//")


def is_url(name: object) -> bool:
    return isinstance(name, str) and bool(_URL.match(name))


def is_medium_name(name: str) -> bool:
    return is_image_name(name) or ("." in name and is_video_name(name))


def names_media(value: object) -> bool:
    """Whether a cell names an image, video or sound. A URL does not count: it says where something came from."""
    name = value[0] if isinstance(value, list) and value else value
    return (
        isinstance(name, str) and not is_url(name) and (is_image_name(name) or name.lower().endswith(UNREADABLE_MEDIA))
    )


def read_file(path: str, most_bytes: int | None = None) -> bytes:
    """An image's bytes. A pipe or device is refused, since reading one may never end.

    A caller that reads many passes the limit on members, which is slow to look up.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        raise BadSample("missing image") from None
    except OSError as error:
        if error.errno not in _FAULTS_OF_THE_PATH:
            raise  # The file system is failing, and a rerun may find the image whole.
        raise BadSample("unreadable image", str(error.strerror)) from None
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise BadSample("unreadable image", "it is not a file")
        if status.st_size > (most_bytes or limits.MEMBER_BYTES.value):
            raise BadSample("image too large", f"it is past {limits.MEMBER_BYTES}")
        data = os.read(descriptor, status.st_size)
        while len(data) < status.st_size and (more := os.read(descriptor, status.st_size - len(data))):
            data += more
        return data
    finally:
        os.close(descriptor)


def file_size(path: str) -> int:
    """-1 for a file that is missing."""
    try:
        return os.path.getsize(path)
    except OSError:
        return -1


class ImageResolver:
    """Forgives backslashes, letter case, Unicode forms, a missing suffix and a Windows drive."""

    def __init__(self, folders: Sequence[str], allow_outside: bool) -> None:
        self.folders = tuple(folders)
        self._allow_outside = allow_outside
        self._real = tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)
        self._inside: dict[str, bool] = {}
        self._token = uuid.uuid4()

    @classmethod
    def of(cls, source: Source, options: Options) -> "ImageResolver":
        given = [Path(os.path.abspath(folder)) for folder in options.images or source.image_folders()]
        inner = [path for folder in given for path in folders_named(folder, *_USUAL_FOLDERS)]
        return cls(list(dict.fromkeys(map(str, given + inner))), options.allow_outside)

    def find(self, name: str) -> tuple[str, str]:
        """The file's path, and its name as the folder spells it."""
        if is_url(name):
            raise BadSample("image is a URL", "img2dataset downloads images, and wdspipe converts its shards")
        if not name.strip():
            raise BadSample("missing image", "the row names none")
        refused = False
        for folder, relative in self._guesses(name):
            path = f"{folder}/{relative}" if folder else relative
            try:
                mode = os.lstat(path).st_mode
            except (OSError, ValueError):
                refused |= not self._allow_outside and relative.startswith("../")
                continue
            if stat.S_ISDIR(mode):
                continue
            if self._allow_outside or self._is_inside(path, is_link=stat.S_ISLNK(mode)):
                return path, relative
            refused = True
        if refused:
            raise BadSample("path outside the image folder", "pass --allow-outside, or name its folder with --images")
        raise BadSample("missing image", ENCODING_HINT if re.search("[\udc80-\udcff]", name) else "")

    def _guesses(self, name: str) -> Iterator[tuple[str, str]]:
        """Folders with names in them, the likeliest first."""
        clean = name.strip().replace("\\", "/")
        if _WINDOWS_ROOT.match(clean):  # Of another machine's path, only the end can mean anything here.
            words = posixpath.normpath(clean).split("/")
            names = ["/".join(words[start:]) for start in range(1, len(words)) if words[start]]
        elif clean.startswith("/"):
            path = posixpath.normpath(clean)
            own = next((folder for folder in self.folders if path.startswith(folder + "/")), "")
            yield own, path.removeprefix(own + "/") if own else path
            return
        else:
            names = list(dict.fromkeys([posixpath.normpath(clean), posixpath.normpath(name)]))
        for relative in names:
            for folder in self.folders:
                yield folder, relative
        for relative in names:
            for folder in self.folders:
                # `train/a.jpg` is meant for the folder `train` too.
                for inner in dict.fromkeys([relative, relative.removeprefix(Path(folder).name + "/")]):
                    if spelled := self._respell(folder, inner):
                        yield folder, spelled

    def _respell(self, folder: str, relative: str) -> str | None:
        """The one file that the name can mean, if there is exactly one."""
        words: list[str] = []
        for word in relative.split("/"):
            matches = _listing("/".join([folder, *words]), self._token).get(folded_name(word), [])
            if word not in matches and len(matches) != 1:
                return None
            words.append(word if word in matches else matches[0])
        return "/".join(words)

    def _is_inside(self, path: str, *, is_link: bool) -> bool:
        if is_link:
            return os.path.realpath(path).startswith(self._real)
        folder = path.rpartition("/")[0]
        if folder not in self._inside:
            self._inside[folder] = os.path.join(os.path.realpath(folder), "").startswith(self._real)
        return self._inside[folder]


@lru_cache(maxsize=256)
def _listing(folder: str, token: uuid.UUID) -> dict[str, list[str]]:
    """Files by their folded names. A worker keeps it across the parts of the conversion that has this token."""
    listing: dict[str, list[str]] = {}
    for name in os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else ():
        listing.setdefault(folded_name(name), []).append(name)
        if is_medium_name(name):
            listing.setdefault(folded_name(name.rpartition(".")[0]), []).append(name)
    return listing


def stem_of(name: str) -> str:
    """A file's name whatever its folder, spelling and suffix: `A.xml`, `x/a.jpg` and `a.jpg.xml` have one stem."""
    stem = name[name.rfind("/") + 1 :].rpartition(".")[0] or name[name.rfind("/") + 1 :]
    return folded_name(stem.rpartition(".")[0] if is_medium_name(stem) else stem)


def folded_name(name: str) -> str:
    """A name whatever its letter case and Unicode form."""
    return unicodedata.normalize("NFKC", name).casefold()
