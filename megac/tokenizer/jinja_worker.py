"""The program that renders chat templates for sandbox.py. Each request and each reply is a line of JSON.

It imports nothing from megac, so it starts quickly. Templates get the filters and functions that transformers has.
"""

import json
import random
import resource
import signal
import sys
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _GenerationTag(Extension):
    """{% generation %} ... {% endgeneration %} prints its body between the two `marks`."""

    tags = {"generation"}  # noqa: RUF012
    marks = "", ""

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_enclose"), [], [], body).set_lineno(line)

    def _enclose(self, caller: Callable[[], str]) -> str:
        return caller().join(self.marks)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(8)
def _compile(source: str) -> Template:
    extensions = [_GenerationTag, loopcontrols]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    return environment.from_string(source)


def _render(request: dict[str, Any]) -> dict[str, str]:
    _GenerationTag.marks = request["marks"]
    now = datetime.fromisoformat(request["now"])
    random.seed(0)  # for the `random` filter
    parts, length = [], 0
    for part in _compile(request["template"]).generate(request["variables"], strftime_now=lambda to: now.strftime(to)):
        parts.append(part)
        if (length := length + len(part)) > request["characters"]:
            return {"fault": f"wrote more than the limit of {request['characters']:,} characters"}
    return {"text": "".join(parts)}


def main(memory: int) -> None:
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + memory
    if not 0 <= resource.getrlimit(resource.RLIMIT_AS)[0] <= size:
        resource.setrlimit(resource.RLIMIT_AS, (size, size))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for line in sys.stdin.buffer:
        try:
            request = json.loads(line)
            signal.setitimer(signal.ITIMER_PROF, request["seconds"])  # ends the process, even inside a C function
            reply = _render(request)
        except MemoryError:
            reply = {"fault": f"needed more than the limit of {memory >> 20} MiB of memory"}
        except TemplateSyntaxError as error:
            reply = {"fault": f"has an error in its line {error.lineno}: {error.message!s:.300}"}
        except Exception as error:  # a template can cause any
            reply = {"error": f"{error!s:.500}"}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
