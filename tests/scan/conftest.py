import json
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy
import pytest


@pytest.fixture
def scan(project, tmp_path):
    """`dryfit scan` in the project, with its status, output, JSON summary and saved lengths."""

    def start(*arguments, env=None, saves=True):
        summary, lengths = tmp_path / "summary.json", tmp_path / "lengths.npy"
        summary.unlink(missing_ok=True)
        lengths.unlink(missing_ok=True)
        outputs = ["--json", summary, "--lengths", lengths] if saves else []
        command = [sys.executable, "-m", "dryfit", "scan", *map(str, [*arguments, *outputs])]
        environment = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
        done = subprocess.run(command, cwd=project, env=environment, capture_output=True, timeout=120)
        out, err = done.stdout.decode(), done.stderr.decode()
        print(out, err)
        assert done.returncode in (0, 2)
        return SimpleNamespace(
            status=done.returncode,
            out=out,
            err=err,
            summary=json.loads(summary.read_text()) if summary.exists() else None,
            lengths=numpy.load(lengths).tolist() if lengths.exists() else None,
        )

    return start


@pytest.fixture
def write(project):
    """Writes a file in the project, byte for byte, and returns its name."""

    def save(name, content):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return save
