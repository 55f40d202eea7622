#!/usr/bin/env python3
"""Write the C++ file that embeds the kernel templates and every header that they include.

NVRTC finds a header in memory only by the exact text of its #include, so each one is rewritten to a single name.
NVRTC also lacks GNU's dialect, so what NCCL's headers use of it is respelled. Every line keeps its number.
"""

import argparse
import hashlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"]+)[>"]', re.MULTILINE)
STAND_IN = "stdint.h"

# Comments, literals, and the backslashes that continue a macro.
NOT_CODE = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'|\\(?=\n)""", re.DOTALL)
ATTRIBUTE = r"__attribute__\s*\(\((?:[^()]|\([^()]*\))*\)\)"
TRAILING_ATTRIBUTES = re.compile(rf"\}}((?:\s*{ATTRIBUTE})+)")
TYPE_HEAD = re.compile(rf"\b(enum\s+(?:class|struct)|enum|struct|union|class)\b(?:{ATTRIBUTE}|[\w\s:])*\Z")
STATEMENT_EXPRESSION_END = re.compile(r";\s*(\})\s*\)")
JUMP = re.compile(r"\b(?:return|goto|break|continue)\b")
FLEXIBLE_ARRAY = re.compile(r"\[(\s*)\]\s*;\s*\}")
# A union's view of T in words, of which the code uses only those that divide T.
WORDS_OF_T = re.compile(r"\[(sizeof\(T\) ?/ ?\d+)\];")
# NVRTC refuses even to see a host function declared.
HOST_DECLARATION = re.compile(r"\bNCCL_EXTERN_C\s+(__host__)(?!\s+__device__)")
# GCC's side of an #ifdef is the one that nvcc takes. Defining __GNUC__ would also send CCCL there.
NVRTC_WORDS = {
    "__GNUC__": "__CUDACC_RTC__",
    "__builtin_ffsll": "__ffsll",
    "__builtin_memcpy": "memcpy",
    "__typeof__": "typeof",
}
GNU_WORD = re.compile(rf"\b(?:{'|'.join(NVRTC_WORDS)})\b")

# Replaces text[start:end].
Edit = tuple[int, int, str]


@dataclass(frozen=True)
class Source:
    root: Path
    name: str

    @property
    def path(self) -> Path:
        return self.root / self.name


@dataclass(frozen=True)
class Roots:
    project: Path
    nccl: Path | None
    cccl: Path | None

    def stand_in(self, name: str) -> Source:
        """A host header without a stand-in of its own gets the general one."""
        own = Source(self.project / "jit_templates/hw/stand_ins", name)
        return own if own.path.is_file() else Source(own.root, STAND_IN)

    def resolve(self, name: str, includer: Source) -> Source | None:
        """Find what an #include means. None leaves it as it is: it is generated, or not for NVRTC."""
        beside = (includer.path.parent / name).resolve()
        if includer.root == self.nccl and beside.is_file():
            return Source(includer.root, str(beside.relative_to(includer.root)))
        for root in (self.project, self.nccl, self.cccl):
            if root and (root / name).is_file() and (root != self.nccl or name.startswith("nccl")):
                return Source(root, name)
        # Whatever NCCL takes from the host's headers comes from a stand-in.
        if includer.root == self.nccl or (self.nccl and includer.root == self.project and name == STAND_IN):
            return self.stand_in(name)
        return None


def opening_brace(code: str, closing: int) -> int:
    depth = 0
    for at in range(closing, -1, -1):
        depth += (code[at] == "}") - (code[at] == "{")
        if depth == 0:
            return at
    raise ValueError("a closing brace has no opening one")


def leading_attributes(code: str) -> Iterator[Edit]:
    """Move `packed` and `aligned` from after a type's braces, where NVRTC ignores them, to after its keyword."""
    for trailing in TRAILING_ATTRIBUTES.finditer(code):
        opening = opening_brace(code, trailing.start())
        if head := TYPE_HEAD.search(code, code.rfind(";", 0, opening) + 1, opening):
            for attribute in re.compile(ATTRIBUTE).finditer(code, *trailing.span(1)):
                yield head.end(1), head.end(1), " " + " ".join(attribute[0].split())
                yield *attribute.span(), "\n" * attribute[0].count("\n")


def called_lambdas(code: str) -> Iterator[Edit]:
    """Turn each statement expression, `({ a; b; })`, into `([&] { a; return b; }())`."""
    for end in STATEMENT_EXPRESSION_END.finditer(code):
        opening = opening_brace(code, end.start(1))
        if not code[:opening].rstrip().endswith("("):
            continue
        if JUMP.search(code, opening, end.start()):
            raise ValueError("a statement expression has a jump, which a lambda would not pass on")
        last = max(opening, code.rfind(";", opening, end.start())) + 1
        yield opening, opening, "[&] "
        yield last, last, " return"
        yield end.end(1), end.end(1), "()"


def without_gnu_dialect(text: str) -> str:
    code = NOT_CODE.sub(lambda match: re.sub(r".", " ", match[0]), text)
    edits = [*leading_attributes(code), *called_lambdas(code)]
    edits += [(*word.span(), NVRTC_WORDS[word[0]]) for word in GNU_WORD.finditer(code)]
    # NVRTC has no array without elements. One element moves no member, but it does add to the struct's size.
    edits += [(array.end(1), array.end(1), "1") for array in FLEXIBLE_ARRAY.finditer(code)]
    edits += [(*array.span(1), f"{array[1]} > 0 ? {array[1]} : 1") for array in WORDS_OF_T.finditer(code)]
    edits += [(*declaration.span(1), "") for declaration in HOST_DECLARATION.finditer(code)]
    for start, end, replacement in sorted(edits, reverse=True):
        text = text[:start] + replacement + text[end:]
    return text


def rewritten(source: Source, roots: Roots, found: list[Source]) -> str:
    """Return the file's text as NVRTC needs it, and add the files that it includes to `found`."""

    def rename(match: re.Match[str]) -> str:
        target = roots.resolve(match[1], source)
        if target is None:
            return match[0]
        found.append(target)
        return match[0] if target.name == match[1] else f"#include <{target.name}>"

    text = INCLUDE.sub(rename, source.path.read_text(encoding="utf-8"))
    try:
        return without_gnu_dialect(text) if source.root == roots.nccl else text
    except ValueError as error:
        sys.exit(f"Cannot respell {source.path} for NVRTC: {error}.")


def closure(programs: list[Source], roots: Roots) -> dict[Source, str]:
    texts: dict[Source, str] = {}
    pending = list(programs)
    while pending:
        source = pending.pop()
        if source not in texts:
            texts[source] = rewritten(source, roots, pending)
    return dict(sorted(texts.items(), key=lambda item: item[0].name))


def table_lines(name: str, texts: dict[Source, str]) -> Iterator[str]:
    yield f"static const SourceFile {name}[] = {{"
    yield from (f'{{"{source.name}", R"embedded({text})embedded"}},' for source, text in texts.items())
    yield "};"


def cpp_lines(texts: dict[Source, str], releases: dict[Path, str]) -> Iterator[str]:
    """`releases` has, for each NCCL's include folder, the numbers with which its NcclHeaders starts."""
    digest = hashlib.sha256("".join(f"{source.name}\0{text}\0" for source, text in texts.items()).encode())
    yield '#include "runtime/embedded_sources.h"\nnamespace laneway {'
    yield from table_lines("kFiles", {source: text for source, text in texts.items() if source.root not in releases})
    for index, root in enumerate(releases):
        yield from table_lines(f"kNccl{index}", {source: text for source, text in texts.items() if source.root == root})
    entries = ", ".join(f"{{{numbers}, kNccl{index}}}" for index, numbers in enumerate(releases.values()))
    if releases:
        yield f"static const NcclHeaders kNccls[] = {{{entries}}};"
    members = f'kFiles, {"kNccls" if releases else "{}"}, "{digest.hexdigest()}"'
    yield f"EmbeddedSources embeddedSources() {{ return {{{members}}}; }}\n}}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("project", "output", "depfile"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--cccl", type=Path, help="its include folder; left out for the host compiler")
    parser.add_argument(
        "--nccl", nargs=2, action="append", default=[], metavar=("FOLDER", "NUMBERS"), help="newest first"
    )
    parser.add_argument("programs", type=Path, nargs="+")
    args = parser.parse_args()
    project = args.project.resolve()
    programs = [Source(project, str(path.resolve().relative_to(project))) for path in args.programs]
    releases = {Path(folder).resolve(): numbers for folder, numbers in args.nccl}
    texts: dict[Source, str] = {}
    folders: list[Path | None] = [*releases] or [None]
    for nccl in folders:
        texts |= closure(programs, Roots(project, nccl, args.cccl and args.cccl.resolve()))
    args.output.write_text("\n".join(cpp_lines(texts, releases)), encoding="utf-8")
    inputs = " ".join(str(source.path).replace(" ", "\\ ") for source in texts)
    args.depfile.write_text(f"{args.output}: {inputs}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
