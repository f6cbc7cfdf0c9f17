import runpy
from pathlib import Path

from megac.flags import build_parser


def test_the_flags_page_is_up_to_date():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "flags_page.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "run python tools/flags_page.py"


def test_help_lists_what_is_implemented():
    text = build_parser().format_help()
    assert "--metrics-file FILE" in text
    assert "--use-flash-attn" not in text
