"""Every public name is a promise. `public.txt` lists them, and running this file rewrites that."""

import ast
import difflib
import inspect
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path

import pytest
import typer.main

import gymbal
import gymbal.compiled
import gymbal.sources
import gymbal.testing
from gymbal.cli import app

PINNED = Path(__file__).with_name("public.txt")
MODULES = gymbal, gymbal.transforms, gymbal.sources, gymbal.compiled, gymbal.testing
NAMES = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}
NAMES["gymbal.Pipeline.stream()"] = type(gymbal.Pipeline([]).stream())  # it has no public name
CLASSES = {thing: name for name, thing in NAMES.items() if inspect.isclass(thing)}
PROTOCOLS = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__")
ADVICE = """The public surface differs from tests/public.txt. Programs are written against it, so a line
may only be added, or extended by a parameter with a default. If that is what you meant, rewrite the file:

    .venvs/current/bin/python tests/test_public.py
"""


def parameters(function, skip=0):
    """Without annotations, whose text differs between versions of Python and NumPy."""
    kept = list(inspect.signature(function).parameters.values())[skip:]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in kept]))


def members(cls):
    """`{name: form}` of what gymbal's code puts in the class and its bases, or sets on `self`."""
    found = {}
    for owner in reversed(cls.__mro__):
        if owner.__module__.startswith("gymbal."):
            nodes = ast.walk(ast.parse(inspect.getsource(owner)))
            stored = [x for x in nodes if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store)]
            names = [x.attr for x in stored if ast.unparse(x.value) == "self"]
            found |= dict.fromkeys([*names, *inspect.get_annotations(owner)]) | vars(owner)
    return {name: member_form(found[name]) for name in sorted(found) if name[0] != "_" or name in PROTOCOLS}


def member_form(member):
    if isinstance(member, classmethod | staticmethod):
        return f"{parameters(member.__func__, isinstance(member, classmethod))}  # on the class"
    return parameters(member, 1) if inspect.isfunction(member) else ""


def field_line(field):
    default = field.default if field.default_factory is MISSING else field.default_factory()
    return (
        field.name
        + f" = {default!r}" * (default is not MISSING)
        + "  # field"
        + " by keyword" * field.kw_only
    )


def class_lines(name, cls):
    """What it has unchanged from a public base is listed only there."""
    base = next(x for x in cls.__mro__[1:] if x in CLASSES or not x.__module__.startswith("gymbal."))
    base_name = CLASSES.get(base) or f"{base.__module__.partition('.')[0]}.{base.__name__}"
    yield f"class {name}" + f" < {base_name}" * (base is not object)
    listed = members(base)
    if is_dataclass(cls):
        yield from (f"{name}.{field_line(field)}" for field in fields(cls) if field.name[0] != "_")
        listed |= {field.name: members(cls).get(field.name) for field in fields(cls)}
    elif name.endswith(cls.__name__) and inspect.isfunction(cls.__init__):
        yield name + parameters(cls.__init__, 1)
    yield from (f"{name}.{part}{form}" for part, form in members(cls).items() if listed.get(part) != form)


def command_lines(name, command):
    yield name
    for each in command.params:
        is_option = each.param_type_name == "option"
        words = "|".join(each.opts) if is_option else each.metavar
        words += " VALUE" * (is_option and not each.is_flag) + " ..." * each.multiple
        yield f"{name} {words}" + f" = {each.default!r}" * (each.default not in (None, False))
    for word, part in sorted(getattr(command, "commands", {}).items()):
        yield from command_lines(f"{name} {word}", part)


def surface():
    for name, thing in sorted(NAMES.items(), key=lambda pair: pair[0].rpartition(".")):
        if inspect.isclass(thing):
            yield from class_lines(name, thing)
        else:
            yield f"module {name}" if inspect.ismodule(thing) else name + parameters(thing)
    yield from command_lines("$ gymbal", typer.main.get_command(app))


@pytest.mark.slow  # it parses the source of every class
def test_the_public_surface_is_as_it_was_promised():
    pinned, now = PINNED.read_text().splitlines(), list(surface())
    if now != pinned:
        diff = difflib.unified_diff(pinned, now, "promised", "now", n=0, lineterm="")
        pytest.fail("\n".join([ADVICE, *diff]), pytrace=False)


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
