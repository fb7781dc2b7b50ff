"""Writes docs/api.md from the signatures and docstrings of the public API.

It parses the source and imports none of it, so the page is the same on every Python and torch.
`tests/test_docs.py` checks that the page is current.
"""

import ast
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/api.md"
PACKAGES = ("edgefuse", "edgefuse.distributed")
MAX_SIGNATURE_COLUMNS = 100

INTRODUCTION = """\
# API reference

The public API is what this page lists, and the [commands](usage.md#commands). All else is private.
`python scripts/write_api.py` writes the page from the docstrings."""


@dataclass(frozen=True)
class Module:
    lines: list[str]
    tree: ast.Module


@dataclass(frozen=True)
class Definition:
    module: str
    node: ast.FunctionDef | ast.ClassDef


@functools.cache
def parse(module: str) -> Module:
    path = ROOT.joinpath("src", *module.split("."))
    file = path / "__init__.py"
    text = (file if file.exists() else path.with_suffix(".py")).read_text(encoding="utf-8")
    return Module(text.splitlines(), ast.parse(text))


def find(module: str, name: str) -> Definition | None:
    """The function or class that a name means in a module, or None if it is not one of ours."""
    tree = parse(module).tree
    for node in reversed(tree.body):  # an implementation comes after its overloads
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
            return Definition(module, node)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("edgefuse"):
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return find(node.module, alias.name)
    return None


def exported(package: str) -> Iterator[Definition]:
    for node in parse(package).tree.body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            for name in ast.literal_eval(node.value):
                definition = find(package, name)
                if definition is None:
                    raise LookupError(f"{package}.__all__ has {name}, but the package does not import it")
                yield definition


def is_public(name: str) -> bool:
    return name == "__call__" or not name.startswith("_")


def methods(node: ast.ClassDef) -> list[ast.FunctionDef]:
    return [each for each in node.body if isinstance(each, ast.FunctionDef) and is_public(each.name)]


def fields(node: ast.ClassDef) -> list[ast.AnnAssign]:
    return [
        each for each in node.body if isinstance(each, ast.AnnAssign) and is_public(ast.unparse(each.target))
    ]


def has_decorator(node: ast.FunctionDef, *names: str) -> bool:
    return any(ast.unparse(each).rpartition(".")[2] in names for each in node.decorator_list)


def overloads(definition: Definition) -> list[ast.FunctionDef]:
    """A function's overloads, or else the function itself."""
    nodes = [each for each in parse(definition.module).tree.body if isinstance(each, ast.FunctionDef)]
    nodes = [each for each in nodes if each.name == definition.node.name]
    return nodes[:-1] or nodes


def result_classes(definition: Definition) -> Iterator[Definition]:
    """Our classes that a function returns, or that a class's public methods and fields yield."""
    node = definition.node
    if isinstance(node, ast.ClassDef):
        annotations = [each.returns for each in methods(node)] + [each.annotation for each in fields(node)]
    else:
        annotations = [each.returns for each in overloads(definition)]
    for annotation in filter(None, annotations):
        for name in re.findall(r"(?<![\w.])[A-Z]\w+", ast.unparse(annotation)):
            found = find(definition.module, name)
            if found and isinstance(found.node, ast.ClassDef):
                yield found


def source(node: ast.expr) -> str:
    """An annotation's text, without the quotes of a forward reference."""
    is_quoted = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return node.value if is_quoted else ast.unparse(node)


def parameter(argument: ast.arg, default: ast.expr | None = None) -> str:
    text = f"{argument.arg}: {source(argument.annotation)}" if argument.annotation else argument.arg
    return text if default is None else text + " = " + ast.unparse(default).replace("'", '"')


def parameters(arguments: ast.arguments) -> list[str]:
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    texts = list(map(parameter, positional, defaults))
    if arguments.posonlyargs:
        texts.insert(len(arguments.posonlyargs), "/")
    if arguments.vararg:
        texts.append("*" + parameter(arguments.vararg))
    elif arguments.kwonlyargs:
        texts.append("*")
    texts += map(parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        texts.append("**" + parameter(arguments.kwarg))
    return [text for text in texts if text not in ("self", "cls")]


def signature(name: str, node: ast.FunctionDef) -> str:
    texts = parameters(node.args)
    result = f" -> {source(node.returns)}" if node.returns and node.name != "__init__" else ""
    line = f"{name}({', '.join(texts)}){result}"
    if len(line) <= MAX_SIGNATURE_COLUMNS:
        return line
    return "\n".join([f"{name}(", *(f"    {text}," for text in texts), f"){result}"])


def code(text: str) -> str:
    return f"```py\n{text}\n```"  # the tests run the blocks that are marked "python"


def docstring(node: ast.FunctionDef | ast.ClassDef) -> str:
    """As Markdown: lines of the form `argument: meaning` become a list, and a lone `*` is escaped."""
    text = ast.get_docstring(node) or ""
    text = re.sub(r"^([a-z_]+(?:, [a-z_]+)*): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"`[^`]*`|\*", lambda match: r"\*" if match[0] == "*" else match[0], text)


def attribute_rows(definition: Definition) -> Iterator[tuple[str, str, str]]:
    """The name, type and meaning of each field and property. A field's meaning is the comment on its line."""
    for field in fields(definition.node):
        comment = parse(definition.module).lines[field.end_lineno - 1].partition("  # ")[2]
        yield ast.unparse(field.target), source(field.annotation), comment
    for method in methods(definition.node):
        if has_decorator(method, "property", "cached_property"):
            yield method.name, source(method.returns), " ".join(docstring(method).split())


def members(definition: Definition) -> Iterator[str]:
    rows = [
        "| " + " | ".join(cell.replace("|", r"\|") for cell in (f"`{name}`", f"`{kind}`", meaning)) + " |"
        for name, kind, meaning in attribute_rows(definition)
    ]
    if rows:
        yield "\n".join(["| Attribute | Type | Meaning |", "|---|---|---|", *rows])
    for method in methods(definition.node):
        if not has_decorator(method, "property", "cached_property", "setter"):
            name = f"{definition.node.name}.{method.name}"
            yield f"#### `{name}`"
            yield code(signature(name, method))
            yield docstring(method)


def entry(name: str, definition: Definition, is_exported: bool) -> Iterator[str]:
    """Only an exported class shows its constructor, since users make none of the others."""
    node = definition.node
    yield f"### {name}"
    if isinstance(node, ast.FunctionDef):
        yield code("\n".join(signature(name, each) for each in overloads(definition)))
    elif is_exported:
        for each in node.body:
            if isinstance(each, ast.FunctionDef) and each.name == "__init__":
                yield code(signature(name, each))
    yield docstring(node)
    if isinstance(node, ast.ClassDef):
        yield from members(definition)


def render() -> str:
    blocks = [INTRODUCTION]
    listed = {definition for package in PACKAGES for definition in exported(package)}

    def add_results(definition: Definition) -> None:
        for result in result_classes(definition):
            if result not in listed:
                listed.add(result)
                blocks.extend(entry(result.node.name, result, is_exported=False))
                add_results(result)

    for package in PACKAGES:
        blocks.append(f"## {package}")
        names = [f"{package}.{definition.node.name}" for definition in exported(package)]
        blocks.append(",\n".join(f"[`{name}`](#{name.replace('.', '').lower()})" for name in names))
        for name, definition in zip(names, exported(package), strict=True):
            blocks.extend(entry(name, definition, is_exported=True))
            add_results(definition)
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8", newline="\n")
