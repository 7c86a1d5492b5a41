"""What the site needs beyond the plain files."""

import re
from typing import Any

import griffe


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Unlink source files, which are beside the manual in a checkout and not in the site."""
    outside = re.escape("../" * len(page.file.src_uri.split("/")))
    return re.sub(rf"\[([^]]+)\]\({outside}[^)]+\)", r"\1", markdown)


class WhatUsersSee(griffe.Extension):
    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        attr.docstring = None  # Inspection would give it that of its type, such as `dict`.

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        for name in [name for name in cls.members if name[0] == "_" and name != "__init__"]:
            cls.del_member(name)
