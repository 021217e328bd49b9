"""A notebook imports only from earlier ones, and chapters match subpackages."""

import json
import re
from pathlib import Path

NOTEBOOKS = sorted((Path(__file__).parents[1] / "nbs").glob("[0-9]*/*.ipynb"))


def code(path):
    return "\n".join(
        "".join(cell["source"]) for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"
    )


def test_lessons_import_only_from_earlier_ones():
    assert len(NOTEBOOKS) > 40
    earlier = set()
    for path in NOTEBOOKS:
        module = re.search(r"#\| ?default_exp (\S+)", code(path))[1]
        assert module in (f"{path.parent.name[3:]}.{path.stem[3:]}", "__init__")
        assert set(re.findall(r"(?:from|import) uni3d\.([\w.]+)", code(path))) <= earlier, path.name
        earlier.add(module)


def test_stored_notebooks_hold_no_errors_or_widgets():
    for path in NOTEBOOKS:
        for cell in json.loads(path.read_bytes())["cells"]:
            for output in cell.get("outputs", []):
                assert output["output_type"] != "error", path.name
                assert not any("widget" in kind for kind in output.get("data", {})), path.name
