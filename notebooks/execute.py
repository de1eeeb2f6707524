"""Run notebooks and store their outputs in place: ``python notebooks/execute.py [NOTEBOOK ...]``.

Timings and progress bars are left out, and warnings go to the terminal.
"""

import os
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

KERNEL = {"display_name": "Python 3", "language": "python", "name": "python3"}


def execute(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, record_timing=False, coalesce_streams=True)
    client.execute(cwd=path.parent, env=os.environ | {"TQDM_DISABLE": "1"})
    for cell in notebook.cells:
        for output in list(cell.get("outputs", [])):
            if output.get("name") == "stderr":
                print(f"{path.name}: {output.text}", file=sys.stderr)
                cell.outputs.remove(output)
    notebook.metadata = {"kernelspec": KERNEL, "language_info": {"name": "python"}}
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
        print(Path(name).name, flush=True)
        execute(Path(name))
