"""Write reference.md from the docstrings: ``make docs``."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import vovkjax as vj
from vovkjax.datasets.synthetic import HardLogistic, HiddenVariable, WrongModel
from vovkjax.estimators.aha import Ensemble
from vovkjax.estimators.certificate import Certificate
from vovkjax.estimators.point import Estimate
from vovkjax.online.combine import CombinedLearners, CombinedPosteriors
from vovkjax.online.ledger import Comparison
from vovkjax.results.posterior import Diagnostics
from vovkjax.results.predictor import Predictor
from vovkjax.target.interop import Potential

PAGE = Path(__file__).with_suffix(".md")
# Calls return these, and no module exports them.
RESULTS = [
    Certificate,
    CombinedLearners,
    CombinedPosteriors,
    Comparison,
    Diagnostics,
    Ensemble,
    Estimate,
    HardLogistic,
    HiddenVariable,
    Potential,
    Predictor,
    WrongModel,
]
# Users call these classes. The library makes the rest, so their arguments are left out.
CALLED = (vj.Aggregator, vj.Experts, vj.Markov, vj.Model, vj.priors.UniformBall)
ARGUMENTS = re.compile(r"\nArgs:\n(    .*\n?)+")
ATTRIBUTES = re.compile(r"Attributes:\n(    .*\n?)+")
ALIASES = {"vj.scores.Loss": "What `loss=` takes: a name, a `Score` or a function."}


def page() -> str:
    chapters = {name: list(entries(name, module)) for name, module in modules("vj", vj)}
    chapters["Other results"] = [entry(kind.__name__, kind) for kind in RESULTS]
    links = (f"[{name}](#{name.lower().replace('.', '').replace(' ', '-')})" for name in chapters)
    parts = [
        "# Reference",
        "Every public name, after `import vovkjax as vj`. `make docs` writes this page from the "
        "docstrings.",
        " · ".join(links),
    ]
    for name, texts in chapters.items():
        parts += [f"## {name}", *texts]
    return "\n\n".join(parts) + "\n"


def public(module: ModuleType) -> dict[str, Any]:
    own = (name for name, value in vars(module).items() if _is_from(value, module.__name__))
    names = getattr(module, "__all__", own)
    return {name: getattr(module, name) for name in sorted(names) if not name.startswith("_")}


def _is_from(value: Any, prefix: str) -> bool:
    return str(getattr(value, "__module__", "")).startswith(prefix)


def modules(name: str, module: ModuleType) -> Iterator[tuple[str, ModuleType]]:
    yield name, module
    for child, value in public(module).items():
        if isinstance(value, ModuleType):
            yield from modules(f"{name}.{child}", value)


def entries(name: str, module: ModuleType) -> Iterator[str]:
    yield markdown(module.__doc__)
    members = sorted(public(module).items(), key=lambda item: inspect.isclass(item[1]))
    for child, value in members:
        if not isinstance(value, ModuleType):
            yield entry(f"{name}.{child}", value)


def entry(name: str, value: Any) -> str:
    parts = [f"### `{name}`"]
    if name in ALIASES:
        return f"{parts[0]}\n\n{ALIASES[name]}"
    made = inspect.isclass(value) and value not in CALLED
    if inspect.isroutine(value) or any(value is kind for kind in CALLED):
        call = name + signature(value.__init__ if inspect.isclass(value) else value)
        parts.append(f"```text\n{textwrap.fill(call, 96, subsequent_indent='    ')}\n```")
    parts.append(markdown(ARGUMENTS.sub("", _cleaned(value)) if made else value.__doc__))
    if inspect.isclass(value):
        for base in value.__mro__[1:]:
            if _is_from(base, "vovkjax") and (listed := ATTRIBUTES.search(_cleaned(base))):
                parts.append(markdown("\n" + listed[0].replace("Attributes", "Also", 1)))
        parts += members(value)
    return "\n\n".join(filter(None, parts))


def _cleaned(value: Any) -> str:
    return inspect.cleandoc(value.__doc__ or "")


def members(kind: type) -> Iterator[str]:
    """The methods and properties that vovkjax defines, inherited ones included."""
    found: dict[str, Any] = {}
    for base in kind.__mro__:
        if _is_from(base, "vovkjax"):
            found = found | {name: v for name, v in vars(base).items() if name not in found}
    for name, member in found.items():
        function = getattr(member, "__func__", member)
        is_property = isinstance(member, property | cached_property)
        if name.startswith("_") or not (is_property or inspect.isfunction(function)):
            continue
        call = name if is_property else name + signature(function)
        yield f"**`.{call}`**" + (f": {markdown(function.__doc__)}" if function.__doc__ else "")


def signature(function: Any) -> str:
    """Without annotations, whose text depends on the versions of Python and NumPy."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return str(inspect.Signature(bare))


def markdown(docstring: str | None) -> str:
    blocks = []
    for block in inspect.cleandoc(docstring or "").split("\n\n"):
        title, _, body = block.partition(":\n")
        if "\n" not in title and body.startswith("    "):
            items = re.split(r"\n(?=\S)", textwrap.dedent(body))
            named = [re.match(r"([\w, ]+): (.*)", item, re.DOTALL) for item in items]
            if title != "Returns" and all(named):
                body = "\n".join(f"- `{m[1]}`: {prose(m[2])}" for m in named if m)
            else:
                body = prose(body)
            blocks.append(f"*{prose('Arguments' if title == 'Args' else title)}*\n\n{body}")
        elif block.startswith((" ", ">>>")):
            blocks.append(f"```text\n{textwrap.dedent(block)}\n```")
        else:
            blocks.append(prose(block))
    return "\n\n".join(blocks)


def prose(text: str) -> str:
    """reStructuredText's code spans as Markdown's, and all else as literal text."""
    pieces = re.split(r"(?::\w+:)?`+([^`]+)`+", " ".join(text.split()))
    return "".join(
        f"`{piece}`" if i % 2 else re.sub(r"([*<$\\])", r"\\\1", piece)
        for i, piece in enumerate(pieces)
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
