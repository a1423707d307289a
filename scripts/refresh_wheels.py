"""Add the wheels in the publishers' release lists to attnsel/core/advice/wheels.tsv.gz."""

from __future__ import annotations

import argparse
import datetime
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import urlopen

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from attnsel.core.advice import catalogue
from attnsel.core.advice.catalogue import Catalogue, Wheel

LISTS = (
    "https://raw.githubusercontent.com/mjun0812/flash-attention-prebuild-wheels/main/doc/packages.md",
    "https://raw.githubusercontent.com/wildminder/AI-windows-whl/main/wheels.json",
)
RELEASES = ("Dao-AILab/flash-attention", "woct0rdho/SageAttention")
PACKAGES = ("flash-attn", "flash-attn-3", "sageattention", "sageattn3")
# Users paste these links into a shell, so nothing but a plain URL on these hosts is taken.
_URL = re.compile(r"https://(?:github\.com|huggingface\.co)/[\w.+%/-]+\.whl", re.ASCII)
_BUILD = re.compile(r"cu(\d+)torch(\d+(?:\.\d+)*)(andhigher)?(?:cxx11abi(true|false))?")
_DATA = Path(__file__).parent.parent / "attnsel" / "core" / "advice" / catalogue.DATA_FILE


def parse(url: str) -> Wheel | None:
    """From the file's name, since some lists mislabel their entries."""
    filename = unquote(url.rpartition("/")[2])
    try:
        package, version, _, _ = parse_wheel_filename(filename)
    except InvalidWheelFilename:
        return None
    build = _BUILD.search(version.local or "")
    if package not in PACKAGES or build is None:
        return None
    cuda, torch, and_higher, abi = build.groups("")
    torch = torch if "." in torch else f"{torch[0]}.{torch[1:-1]}.{torch[-1]}"
    post = re.search(r"\.post\d+$", version.local or "")  # the Windows fork's own number
    tag = "-".join(filename.removesuffix(".whl").split("-")[-3:])
    return Wheel(
        package,
        version.public + (post[0] if post else ""),
        f">={torch}" if and_higher else torch,
        cuda if len(cuda) == 2 else f"{cuda[:2]}.{cuda[2:]}",
        tag,
        "" if "win_" in tag else abi.upper(),
        urlsplit(url).path.split("/")[1],
        url,
    )


def _is_recent(wheel: Wheel) -> bool:
    """Publishers still build old flash-attn releases, which have no kernel for RTX 50."""
    is_old = wheel.package == "flash-attn" and Version(wheel.version) < Version("2.7")
    return not is_old and Version(wheel.torch.lstrip(">=")) >= Version("2.7")


def merged(known: tuple[Wheel, ...], texts: Iterable[str]) -> tuple[Wheel, ...]:
    """A file that was uploaded again keeps the link that it had."""
    found = filter(None, (parse(url) for text in texts for url in _URL.findall(text)))
    new = {wheel[:7]: wheel for wheel in filter(_is_recent, found)}
    return (*known, *(new[build] for build in new.keys() - {wheel[:7] for wheel in known}))


def _read(source: str) -> str:
    if "://" not in source:
        return Path(source).read_text("utf-8")
    with urlopen(source, timeout=60) as response:
        return str(response.read().decode())


def _published_lists() -> Iterator[str]:
    yield from map(_read, LISTS)
    for repository in RELEASES:
        address = f"https://api.github.com/repos/{repository}/releases?per_page=100&page="
        pages = (_read(f"{address}{page}") for page in itertools.count(1))
        yield from itertools.takewhile(lambda text: '"tag_name"' in text, pages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lists", nargs="*", help="files or URLs (default: the publishers' own)")
    parser.add_argument("--listed", default=f"{datetime.date.today():%B %Y}", help="their date")
    parser.add_argument("--data", type=Path, default=_DATA)
    options = parser.parse_args()
    try:
        known = catalogue.from_bytes(options.data.read_bytes()).wheels
        texts = list(map(_read, options.lists) if options.lists else _published_lists())
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Nothing was changed: {error}") from None
    if not merged((), texts):
        raise SystemExit("Nothing was changed: the lists name no wheel.")
    wheels = merged(known, texts)
    options.data.write_bytes(Catalogue(options.listed, wheels).to_bytes())
    print(f"{len(wheels) - len(known)} new wheels. Now run scripts/generate_docs.py.")


if __name__ == "__main__":
    main()
