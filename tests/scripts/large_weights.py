"""Prints digests of all that a script could see of its weights, with or without a GPU. It takes a folder."""

import copy
import hashlib
import json
import pickle
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

WIDTH = 1024
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FILE = Path(sys.argv[1], "weights.pt")
seen = {}


def see(name, values):
    data = (
        values.detach().cpu().double().numpy().tobytes() if torch.is_tensor(values) else repr(values).encode()
    )
    # What a shuffle would draw next.
    seen[name] = hashlib.md5(data).hexdigest(), hashlib.md5(torch.get_rng_state().numpy()).hexdigest()


def layer(dtype=None):
    return nn.Linear(WIDTH + 1, WIDTH + 3, dtype=dtype)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) * 0.02 + torch.arange(WIDTH))
        self.register_buffer("data", torch.rand(WIDTH, WIDTH))


torch.manual_seed(0)
nn.Embedding(1 << 16, 4096, device="meta")
rows = torch.rand(2, WIDTH + 1)

for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
    see(f"uniform {dtype}", layer(dtype).weight)
    see(f"normal {dtype}", nn.Embedding(WIDTH + 1, WIDTH + 3, padding_idx=5, dtype=dtype).weight)
see("strided", layer().weight.data.t().normal_())
see("half of it", layer().weight.data[::2].uniform_())
see("own generator", nn.init.normal_(layer().weight, generator=(own := torch.Generator().manual_seed(1))))
see("own generator after", torch.rand(3, generator=own))
see("truncated", nn.init.trunc_normal_(layer().weight, std=0.02))
see("arithmetic", Table().weight)
see("joined", torch.stack([layer().weight, layer().weight]).transpose(1, 2).contiguous())
see("list", layer().weight[7, :4].tolist())
see("item", layer().weight[7, 7].item())
see("array", layer().weight.detach().numpy()[3, :4].tolist())
see("pickled", pickle.loads(pickle.dumps(layer())).weight)
see("shared", layer().share_memory().weight)
see("sparse", torch.sparse.mm(torch.eye(WIDTH + 3)[:2].to_sparse(), layer().weight))
see("convolved", nn.Conv2d(256, 512, 3)(torch.ones(2, 256, 4, 4)))
see("recurrent", nn.LSTM(512, 512)(torch.ones(2, 1, 512))[0])

student = layer()
teacher = copy.deepcopy(student).double()
nn.init.zeros_(student.weight)
see("copied before a change", teacher(rows.double()))
see("changed", student(rows))

teacher = layer().requires_grad_(False)
see("in a worker", next(iter(DataLoader([0], num_workers=1, collate_fn=lambda _: teacher.weight[:2] * 1))))

torch.save(layer().state_dict(), FILE)
loaded, model = torch.load(FILE, mmap=True), layer(torch.float64)
model.load_state_dict(loaded)
loaded["weight"].mul_(2)
see("loaded before a change", model.weight)
see("converted after a change", loaded["weight"].double())

see("data from a file", torch.load(FILE, mmap=True)["weight"].to(DEVICE, torch.float64))
see("data in a module", Table().to(DEVICE).data)
see("downloaded", layer().weight.data.copy_(torch.ones(WIDTH + 3, WIDTH + 1, device=DEVICE)))
see("teacher after CUDA starts", layer()(rows).to(DEVICE))
teacher = layer().requires_grad_(False)
see(
    "in a later worker",
    next(iter(DataLoader([0], num_workers=1, collate_fn=lambda _: teacher.weight[:2] * 1))),
)

for name, mistake in {
    "shape": lambda: layer().weight.data.copy_(torch.ones(2, 2)),
    "bounds": lambda: layer().weight.data.uniform_(1, 0),
    "join": lambda: torch.cat([layer().weight, layer().weight.t()]),
}.items():
    try:
        mistake()
    except RuntimeError as error:
        see(f"wrong {name}", str(error))

print(json.dumps(seen))
