"""Large models: their weights cost no RAM, and yet the script sees what it would have seen."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest
from conftest import FRAMEWORKS, TESTS
from dryfit.rehearsal.weights import twister

PEAK_GROWTH = """\
import resource, torch
from torch import nn
start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
def megabytes():
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - start) >> 10
"""


@pytest.mark.parametrize("used", [0, 1, 300])
@pytest.mark.parametrize("count", [1, 323, 324, 624, 625, 20_591, 20_592, 624 * 100, 1_000_003])
def test_a_jump_lands_where_drawing_does(used, count):
    twin = random.Random(used)
    twin.getrandbits(32 * used)
    *block, position = twin.getstate()[1]
    twin.getrandbits(32 * count)
    block, position = twister.advance(np.array(block, np.uint32), position, count)
    assert (*block.tolist(), position) == twin.getstate()[1]


def test_a_script_sees_what_it_would_in_a_plain_run(run, tmp_path):
    command = [sys.executable, TESTS / "scripts" / "large_weights.py", tmp_path]
    plain = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rehearsed = run("--unprotected", "--all", "--", *command)
    assert rehearsed.status == 0
    assert json.loads(rehearsed.out.splitlines()[0]) == json.loads(plain)


def test_plain_modules_are_built_converted_and_copied_without_ram(run_warm, script):
    code = """
        import copy
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.words = nn.Embedding(1 << 16, 4096, padding_idx=0)
                self.layers = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(8)))
                self.table = nn.Parameter(torch.randn(1 << 15, 4096) * 0.02)
                nn.init.trunc_normal_(self.table, std=0.02)
                self.words.weight.data.normal_().mul_(0.5)
        model = Model()
        average = copy.deepcopy(model).half().cuda()
        model.to("cuda", torch.bfloat16)
        model.layers(model.words(torch.arange(8).cuda())).sum().backward()
        print(megabytes())
    """
    result = run_warm(script(code, PEAK_GROWTH))
    assert int(result.out.split()[0]) < 250
    assert result.report["breakdown"]["parts"]["parameters"] == pytest.approx(2 << 30, rel=1e-3)
    assert result.report["caveats"] == []


def test_rejection_sampling_is_skipped_and_said_to_be(run_warm, script):
    code = """
        layer = nn.Embedding(1 << 16, 4096)
        nn.init.trunc_normal_(layer.weight, std=1.0)
        layer.cuda()
        print(megabytes())
    """
    result = run_warm(script(code, PEAK_GROWTH))
    assert int(result.out.split()[0]) < 250
    assert ["another step" in caveat for caveat in result.report["caveats"]] == [True]


def test_a_checkpoint_is_loaded_without_being_read(run_warm, script):
    code = """
        import json, struct
        from transformers import LlamaConfig, LlamaForCausalLM
        config = LlamaConfig(vocab_size=65536, hidden_size=2048, num_hidden_layers=1, intermediate_size=4096)
        config.save_pretrained("llama")
        with torch.device("meta"):
            weights = LlamaForCausalLM(config).state_dict()
        header, end = {"__metadata__": {"format": "pt"}}, 0
        for name, weight in weights.items():
            span = [end, end := end + weight.nbytes]
            header[name] = {"dtype": "F32", "shape": weight.shape, "data_offsets": span}
        text = json.dumps(header).encode().ljust(4088)
        with open("llama/model.safetensors", "wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(file.tell() + end)
        models = [
            LlamaForCausalLM.from_pretrained("llama", dtype=torch.bfloat16).cuda(),
            LlamaForCausalLM.from_pretrained("llama", dtype=torch.float16, device_map="cuda"),
            LlamaForCausalLM.from_pretrained("llama", device_map="cuda"),
        ]
        for model in models:
            model(torch.arange(8).cuda()[None])
        print(megabytes(), 2 * end)
    """
    result = run_warm(script(code, PEAK_GROWTH), imports=FRAMEWORKS)
    megabytes, parameter_bytes = map(int, result.out.split()[:2])
    assert megabytes < 300
    assert result.report["breakdown"]["parts"]["parameters"] == pytest.approx(parameter_bytes, rel=1e-3)
