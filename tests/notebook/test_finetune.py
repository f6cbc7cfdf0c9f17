"""examples/finetune.ipynb, in a real Jupyter kernel. This downloads 270 MB."""

import ast
import json
import re

import pytest

from megac.commands.pretrain import script_of

nbformat = pytest.importorskip("nbformat", reason="running a notebook needs the [test] extra")


@pytest.mark.long
def test_the_notebook_teaches_a_published_model_its_task_and_exports_it(run):
    notebook = nbformat.read(script_of("gpt").with_name("finetune.ipynb"), 4)
    nbformat.validate(notebook)
    cells = {cell.id: run(cell.source) for cell in notebook.cells if cell.cell_type == "code"}
    print(*(printed for printed, _ in cells.values()))
    before, after = (re.search(r"(\d) of 4 right; perplexity (.*)", cells[name][0]) for name in ("before", "after"))
    assert (before[1], after[1]) == ("0", "4") and float(after[2]) < 1.5 * float(before[2])
    assert json.loads(cells["chat"][0].splitlines()[0]) == {"name": "Grace", "city": "Boston"}
    sizes = ast.literal_eval(cells["export"][1]["result"]["text/plain"])
    assert 250e6 < sizes["merged/model.safetensors"] < 300e6
    assert 0 < sizes["adapter/adapter_model.safetensors"] < 20e6
