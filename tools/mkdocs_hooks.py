"""The manual links to source files, which are beside it in a checkout and not in the site."""

import re


def on_page_markdown(markdown: str, page, **_) -> str:
    outside = re.escape("../" * len(page.file.src_uri.split("/")))
    return re.sub(rf"\[([^]]+)\]\({outside}[^)]+\)", r"\1", markdown)
