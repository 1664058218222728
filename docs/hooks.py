"""Puts a few files from outside docs/ on the site, so that plain relative links to them work."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

# Each file's place on the site, and its path from docs/.
OUTSIDE = {
    "internals/specification.md": "../specs/README.md",
    "internals/events.schema.json": "../specs/events.schema.json",
    "internals/contributing.md": "../CONTRIBUTING.md",
}
PLACES = {path: place for place, path in OUTSIDE.items()}


def on_files(files, config):
    for place, path in OUTSIDE.items():
        files.append(File.generated(config, place, abs_src_path=str(Path(config.docs_dir, path))))
    return files


def on_page_markdown(markdown, page, **_):
    place = page.file.src_uri
    folder = posixpath.dirname(OUTSIDE.get(place, place))

    def on_the_site(link):
        target = posixpath.normpath(posixpath.join(folder, link[0])).removeprefix("../docs/")
        return posixpath.relpath(PLACES.get(target, target), posixpath.dirname(place) or ".")

    return re.sub(r"(?<=\]\()[\w./-]+\.(?:md|json|png|svg|py)(?=[#)])", on_the_site, markdown)
