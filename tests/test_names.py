import ast
import collections
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_two_classes_share_a_name():
    """A search for a class then finds just one."""
    files = collections.defaultdict(list)
    for path in (*ROOT.glob("runner/**/*.py"), *ROOT.glob("tank/**/*.py")):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                files[node.name].append(path)
    assert len(files) > 100 and not {name: paths for name, paths in files.items() if len(paths) > 1}
