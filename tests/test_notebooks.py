"""Notebooks, and the nvidia-smi that they like to call."""

import json

import pytest


def notebook(*sources):
    cells = [{"cell_type": "code", "source": source.splitlines(keepends=True)} for source in sources]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "# Title\nText"}, *cells]})


def test_a_failure_is_traced_to_its_cell(run, write, project):
    cells = notebook(
        "!pip install no-such-package\n%matplotlib inline\n%env SIZE=8\n",
        "",
        "%%writefile helper.py\nGIB = 1 << 30",
        "%%time\nimport os, torch\nfrom helper import GIB\nsize = int(os.environ['SIZE'])\n!echo size {size}",
        "def block():\n    return torch.empty(size * GIB, dtype=torch.uint8, device='cuda')\nblock()",
        "second = block()",
    )
    result = run(write("work/train.ipynb", cells))
    oom = result.report["oom"]
    # The first block lives on as its cell's result.
    assert (result.status, oom["file"], oom["line"]) == (3, str(project / "work/train.ipynb"), 13)
    assert "[code cell 5] return torch.empty(" in result.out
    assert "size 8\n" in result.out
    assert any("install packages were skipped" in caveat for caveat in result.report["caveats"])
    assert not (project / "work/helper.py").exists()


@pytest.mark.parametrize("text", ["", "[]", '{"cells": [1]}', "[" * 100_000], ids=range(4))
def test_a_damaged_notebook_is_named(run, write, text):
    result = run(write("train.ipynb", text))
    assert (result.status, "Traceback" in result.err) == (2, False)
    assert "can't be read as a notebook" in result.report["reason"]


def test_nvidia_smi_sees_the_virtual_cards(run_warm, script):
    path = script("""
        import subprocess
        kept = torch.empty(1 << 30, dtype=torch.uint8, device="cuda:1")
        def ask(words):
            return subprocess.check_output(["nvidia-smi", *words.split()], text=True).splitlines()
        assert [line[:15] for line in ask("-L")] == ["GPU 0: Tesla T4", "GPU 1: Tesla T4"]
        assert ask("--query-gpu=index,memory.total --format=csv -i 0")[0] == "index, memory.total [MiB]"
        free = ask("--query-gpu=memory.free --format=csv,noheader,nounits")
        assert int(free[1]) == torch.cuda.mem_get_info(1)[0] >> 20 < int(free[0]) - 1024
        assert subprocess.run(["nvidia-smi", "-q"]).returncode == 2
    """)
    report = run_warm("--gpus", "2", path).report
    assert report["verdict"] == "fits"
    assert "nvidia-smi was refused" in report["caveats"][0]
