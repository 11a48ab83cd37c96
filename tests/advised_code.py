"""Finds the Python in a piece of advice: calls with arguments, and keywords with a value."""

import ast
import contextlib
import re
from pathlib import Path

import etprof

PACKAGE = Path(etprof.__file__).parent
BLANK = "BLANK"  # stands for a field of an f-string

_START = re.compile(r"(?<![\w./$-])(?:(?P<keyword>[a-z_][a-z_0-9]*)=(?!=)|[A-Za-z_][\w.]*\()")
_END = re.compile(r"""[)\]}'"]|\b(?:True|False|None|BLANK|\d[\d.e+-]*\d|\d)\b""")
# Their strings are shell scripts, markup, generated code, or patterns for rewording advice.
_NOT_PROSE = (
    "devices/remote/peak_memory.py",
    "lowering/reproducer/excerpt.py",
    "cli/advice.py",
    "records/recipe.py",
)
_NOT_A_SENTENCE = re.compile(r"^def |\\[a-zA-Z(.\[]|\(\?|<\w+[ >]|</|\$[\w?!]|this\.")


def snippets(text):
    """As in ["etprof.tune(model, args)", "recipe='int8'"]."""
    found, position = [], 0
    while start := _START.search(text, position):
        code = _shortest_code(text, start)
        position = start.start() + len(code) if code else start.end()
        if (code and not code.endswith("()")) or (code and start["keyword"]):
            found.append(code)
    return found


def _shortest_code(text, start):
    if start["keyword"] and not re.match(r"""[\w'"\[{(]""", text[start.end() :]):
        return ""  # only the argument's name, as in "pass samples= for more"
    for end in _END.finditer(text, start.end()):
        code = text[start.start() : end.end()]
        with contextlib.suppress(SyntaxError):
            call = parse(code)
            if len(call.args) + len(call.keywords) == 1:
                return code
    if start["keyword"] or text[start.end() - 2] != ".":
        return re.match(r"\S+", text[start.start() :])[0]  # it does not parse, so it will not run
    return ""


def parse(code):
    """A snippet as the only argument of a call, which is how a keyword parses too."""
    return ast.parse(f"call({code})", mode="eval").body


def sentences():
    """Each string of the package that a user may read, with its file."""
    for file in sorted(PACKAGE.rglob("*.py")):
        name = file.relative_to(PACKAGE).as_posix()
        if name not in _NOT_PROSE:
            for text in _strings(ast.parse(file.read_text("utf-8"))):
                if not _NOT_A_SENTENCE.search(text):
                    yield name, text


def _strings(node):
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return  # a docstring; tests/docs runs the documentation
    if isinstance(node, ast.FunctionDef) and node.name.startswith("script_lines"):
        return  # a backend's lines of export.py, which `package` runs before it writes them
    if isinstance(node, ast.JoinedStr):
        yield "".join(
            part.value if isinstance(part, ast.Constant) else BLANK for part in node.values
        )
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    else:
        for child in ast.iter_child_nodes(node):
            yield from _strings(child)
