"""Execute the notebooks, and save them with their outputs: `python -m notebooks.run [NAME ...]`."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parent


def execute(path: Path) -> nbformat.NotebookNode:
    """Run a notebook in an empty folder. Streamed pieces are joined, and what went to stderr is dropped."""
    notebook = nbformat.read(path, as_version=4)
    with TemporaryDirectory() as folder:
        client = NotebookClient(notebook, timeout=600, coalesce_streams=True, record_timing=False)
        client.execute(cwd=folder)
    for cell in notebook.cells:
        for output in [output for output in cell.get("outputs", []) if output.get("name") == "stderr"]:
            print(f"{path.name} wrote to stderr: {output.text.strip()}")
            cell.outputs.remove(output)
    return notebook


def main() -> None:
    paths = {path.stem.partition("-")[2]: path for path in sorted(FOLDER.glob("*.ipynb"))}
    parser = argparse.ArgumentParser(prog="python -m notebooks.run", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(paths)} (default: all)")
    parser.add_argument("--out", type=Path, default=FOLDER, help="where to save them (default: in place)")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in paths]:
        parser.error(f"there is no notebook {unknown[0]!r}, only {', '.join(paths)}")
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.names or paths:
        started = perf_counter()
        nbformat.write(execute(paths[name]), args.out / paths[name].name)
        print(f"{paths[name].name}: {perf_counter() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
