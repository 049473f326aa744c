"""Puts a new export in the place of an old one, so that no reader ever finds parts of both."""

import ctypes
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from keras_eum._base.backend import tf

# Without the graph a folder does not load, so it is the first to go and the last to come.
_GRAPH = "saved_model.pb"
# What the new export need not write over, but must not find beside it.
_STALE = ("saved_model.pbtxt", "variables/variables.data-*-of-*")
_CURRENT_FOLDER, _EXCHANGE = -100, 2  # Linux's AT_FDCWD; its RENAME_EXCHANGE, and macOS's too


def write_whole(path: str, write: Callable[[str], None]) -> None:
    """`write` fills a new folder. Whatever else `path` holds is kept."""
    if "://" in path:
        return _write_remotely(path, write)
    target = Path(path).resolve()
    if target.exists() and not target.is_dir():
        raise ValueError(f"`path` must be a folder. Received: the file {path!r}. Pass another.")
    target.parent.mkdir(parents=True, exist_ok=True)
    is_fixed = target.exists() and (
        os.path.ismount(target) or not os.access(target.parent, os.W_OK)
    )
    scratch = Path(tempfile.mkdtemp(prefix=".export-", dir=target if is_fixed else target.parent))
    try:
        write(str(new := scratch / "new"))
        _flush(new)
        if not target.exists():
            new.rename(target)
        elif is_fixed or not (target / _GRAPH).exists() or not _swapped(new, target):
            _move_in(new, target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _write_remotely(path: str, write: Callable[[str], None]) -> None:
    if tf.io.gfile.exists(tf.io.gfile.join(path, _GRAPH)):
        raise ValueError(
            f"`path` holds an export, which remote storage cannot replace in one step. Received: "
            f"path={path!r}. Write each export to a new folder."
        )
    write(path)


def _flush(folder: Path) -> None:
    """Or a power cut could leave the new names on empty files."""
    for name in _files(folder):
        with (folder / name).open("rb+") as opened:
            os.fsync(opened.fileno())


def _files(folder: Path) -> list[Path]:
    """By their paths inside it, with the graph first."""
    found = (one.relative_to(folder) for one in folder.rglob("*") if one.is_file())
    return sorted(found, key=lambda one: one != Path(_GRAPH))


def _outdated(new: Path, target: Path) -> list[Path]:
    stale = (one.relative_to(target) for pattern in _STALE for one in target.glob(pattern))
    # A linked folder may be another export's too, so the link goes, and not its files.
    names = dict.fromkeys(
        name.parent if name.parent.name and (target / name.parent).is_symlink() else name
        for name in [*_files(new), *stale]
    )
    return [name for name in names if os.path.lexists(target / name)]


def _swapped(new: Path, target: Path) -> bool:
    """Exchanges the two folders in one step, where the system can."""
    outdated = {target / name for name in _outdated(new, target)}

    def own(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(folder, name) in outdated]

    try:
        here = Path.cwd()
        shutil.copytree(target, new, True, own, copy_function=os.link, dirs_exist_ok=True)
    except OSError:
        return False
    system, names = ctypes.CDLL(None) if os.name == "posix" else None, (bytes(new), bytes(target))
    if exchange := getattr(system, "renameat2", None):
        failed = exchange(_CURRENT_FOLDER, names[0], _CURRENT_FOLDER, names[1], _EXCHANGE)
    else:
        failed = not (exchange := getattr(system, "renamex_np", None)) or exchange(
            *names, _EXCHANGE
        )
    if not failed and here.is_relative_to(target):
        os.chdir(here)
    return not failed


def _move_in(new: Path, target: Path) -> None:
    """An error undoes the moves. A kill among them leaves a folder that does not load."""
    old = Path(tempfile.mkdtemp(prefix=".replaced-", dir=target))
    moves = [(target / name, old / str(i)) for i, name in enumerate(_outdated(new, target))]
    moves += [(new / name, target / name) for name in _files(new)[::-1]]
    begun = []
    try:
        for move in moves:
            move[1].parent.mkdir(parents=True, exist_ok=True)
            begun.append(move)
            os.replace(*move)
    except BaseException:
        for source, destination in reversed(begun):
            if not os.path.lexists(source):
                os.replace(destination, source)
        old.rmdir()
        raise
    shutil.rmtree(old, ignore_errors=True)
