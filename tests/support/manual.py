"""The commands and the Python snippets on a page of the docs."""

import re
import shlex


def text(page):
    return page.read_text(encoding="utf-8")


def commands(page):
    """The arguments of each indented line that calls amc."""
    lines = re.findall(r"^    (\S.*)", text(page).replace("\\\n", " "), re.MULTILINE)
    found = (re.search(r"(?:^|[ ])amc[ .]([a-z]+ .*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", text(page), re.DOTALL)
