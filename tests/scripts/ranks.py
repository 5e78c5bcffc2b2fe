"""Jobs for several ranks: `ranks.py NAME`."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def stack(depth=8):
    """Each layer has 64 MiB of weights."""
    return nn.Sequential(*(nn.Linear(4096, 4096, bias=False, device="cuda") for _ in range(depth)))


def train(model, batches=None):
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for rows in batches or [8] * 3:
        model(torch.empty(len(rows[0]) if batches else rows, 4096, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def values():
    def own(*shape, dtype=torch.int64):
        return torch.full(shape, RANK + 1, dtype=dtype, device="cuda")

    total, peak, everyone = own(2), own(1, dtype=torch.float32), own(SIZE)
    dist.all_reduce(total)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    dist.all_gather_into_tensor(everyone, own(1))
    assert (total.tolist(), peak.item(), everyone.tolist()) == ([3, 3], 2, [1, 2])
    share, swapped = own(1), own(SIZE)
    dist.reduce_scatter_tensor(share, everyone * 10)
    dist.all_to_all_single(swapped, everyone + 10 * RANK)
    assert (share.item(), swapped.tolist()) == (20 * (RANK + 1), [RANK + 1, RANK + 11])
    names, message = [None] * SIZE, [{"from": RANK, "text": "x" * 300_000 * RANK}]
    dist.all_gather_object(names, "rank" * RANK)
    dist.broadcast_object_list(message, src=1, group=dist.new_group([0, 1]))
    assert (names, message[0]["from"], len(message[0]["text"])) == (["", "rank"], 1, 300_000)
    gift = own(3)
    dist.send(gift, 1) if RANK == 0 else dist.recv(gift, 0)
    assert gift.tolist() == [1, 1, 1]
    dist.barrier()


def ddp():
    train(DistributedDataParallel(stack(), find_unused_parameters=True))


def big_ddp():
    train(DistributedDataParallel(stack(48)))


def fsdp():
    from torch.distributed.fsdp import fully_shard

    model = stack()
    for part in (*model, model):
        fully_shard(part)
    train(model)


def long_row():
    rows = [torch.zeros(1_000_000 if index == 801 else 100, dtype=torch.int8) for index in range(1000)]
    batches = DataLoader(rows, 1, sampler=DistributedSampler(rows, shuffle=False))
    train(DistributedDataParallel(stack(2)), batches)


def stray():
    checkpoint = torch.empty(1 << 30, dtype=torch.uint8, device="cuda:0")  # stray
    train(DistributedDataParallel(stack(1)))
    del checkpoint


card = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(card)
dist.init_process_group("nccl", device_id=card if sys.argv[1] == "values" else None)
globals()[sys.argv[1]]()
dist.destroy_process_group()
