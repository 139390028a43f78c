"""Fails if source files of one crate import each other in a circle.

A file depends on the file that defines each item it names through `crate::`, `super::` or a
child module. Re-exports are followed and are not dependencies themselves. Tests are left out.
"""

import re
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NOT_CODE = re.compile(
    r"""//.*|r(#+)"[\s\S]*?"\1|'(?:\\.|[^\\'])'|"(?:\\[\s\S]|[^"\\])*\""""
)
INLINE_TESTS = re.compile(r"\bmod tests \{[\s\S]*")
USE = re.compile(r"(pub(?:\([^)]*\))? )?\buse ([^;$]+);")
PATH = re.compile(r"(?<![\w:$])\w+(?:::\w+)+")


def expand(tree):
    """`a::{b, c::{d as e}}` as the pairs (b, a::b) and (e, a::c::d)."""
    prefixes, path = [[]], []
    tokens = iter([*re.findall(r"\w+|[{},*]", tree), ","])
    for token in tokens:
        if token == "{":
            prefixes.append(prefixes[-1] + path)
        elif token in ("as", ",", "}"):
            if path:
                whole = prefixes[-1] + (path[:-1] if path[-1] == "self" else path)
                yield next(tokens) if token == "as" else whole[-1], whole
            if token == "}":
                prefixes.pop()
        else:
            path = [*path, token]
            continue
        path = []


class Crate:
    def __init__(self, source):
        self.files, self.names, self.paths = {}, {}, {}
        for file in sorted(source.rglob("*.rs")):
            module = file.relative_to(source).with_suffix("").parts
            if "tests" in module:
                continue
            if module[-1] in ("mod", "lib", "main"):
                module = module[:-1]
            code = INLINE_TESTS.sub("", NOT_CODE.sub("", file.read_text()))
            uses = [
                (public, *use)
                for public, tree in USE.findall(code)
                for use in expand(tree)
            ]
            body = USE.sub("", code)
            self.files[module] = file
            self.names[module] = {name: path for _, name, path in uses}
            self.paths[module] = [path.split("::") for path in PATH.findall(body)] + [
                path
                for public, name, path in uses
                if not public or re.search(rf"\b{re.escape(name)}\b(?!;)", body)
            ]

    def resolve(self, module, path):
        """The module that defines `path` as `module` writes it, or None if it is another crate's."""
        for depth, name in enumerate(path):
            if name == "crate":
                module = ()
            elif name == "super":
                module = module[:-1]
            elif (*module, name) in self.files:
                module = (*module, name)
            elif name in self.names[module] and self.is_local(module, name):
                return self.resolve(
                    module, self.names[module][name] + path[depth + 1 :]
                )
            elif name != "self":
                return module if depth else None
        # A module's own name: the paths that go through it count.
        return None

    def is_local(self, module, name):
        first = self.names[module][name][0]
        return first in ("crate", "super", "self") or (*module, first) in self.files

    def dependencies(self):
        return {
            self.files[module]: {
                self.files[target]
                for path in paths
                if (target := self.resolve(module, path)) not in (None, module)
            }
            for module, paths in self.paths.items()
        }


def cycles(source):
    graph = Crate(source).dependencies()
    while True:
        try:
            TopologicalSorter(graph).prepare()
            return
        except CycleError as error:
            files = error.args[1][::-1]
            yield files
            graph[files[0]].remove(files[1])


def main():
    sources = [Path(name).resolve() for name in sys.argv[1:]] or [
        source
        for top in ("sdk", "integrations", "examples")
        for source in ROOT.glob(f"{top}/*/src")
    ]
    found = [(source, files) for source in sorted(sources) for files in cycles(source)]
    for source, files in found:
        print(
            f"{source.parent.name}:",
            " uses ".join(str(file.relative_to(source)) for file in files),
        )
    print(f"{len(found)} import circles in {len(sources)} crates")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
