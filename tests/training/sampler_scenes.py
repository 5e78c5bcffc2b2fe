"""The sampler on two ranks, for two_ranks.py, which imports this before it starts the process group."""

import itertools
import os
import shutil
import tempfile

import accelerate
import dryfit
import dryfit.transformers
import pytest
import torch
import torch.distributed as dist
from accelerate.data_loader import prepare_data_loader
from dryfit import BatchSampler
from sampled import LENGTHS, StockTrainer, cost_of, epochs_of, loader_of, run_lightning, run_trainer
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

RANK = int(os.environ["RANK"])
EXPECTED = epochs_of(rank=RANK, world_size=2)
STEPS = len(EXPECTED) // 3
EARLY = BatchSampler(LENGTHS, cost=cost_of(100 + 2 * RANK, is_saved=False), memory=100_000)


def covers_every_row_once(batches):
    both = [None, None]
    dist.all_gather_object(both, batches)
    rows = sorted(itertools.chain(*both[0], *both[1]))
    return len(both[0]) == len(both[1]) and rows == list(range(len(LENGTHS)))


def ranks_with_different_costs_share_one_plan():
    assert covers_every_row_once(list(EARLY))


def ranks_with_different_seeds_are_refused():
    sampler = BatchSampler(LENGTHS[1:], 400, seed=RANK)
    if RANK == 0:
        list(sampler)
    dist.barrier()
    if RANK == 1:
        with pytest.raises(dryfit.Error, match="differ in `seed`"):
            list(sampler)


def measuring_is_no_collective():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    if RANK == 0:
        dryfit.measure(model, lambda rows, length: model(torch.ones(rows, length, 4)).sum().backward())


def with_accelerate():
    accelerator = accelerate.Accelerator(cpu=True)
    for ranks in ({}, {"world_size": 1}, {"rank": RANK, "world_size": 2}):
        sampler = BatchSampler(LENGTHS, 400, **ranks)
        loader = accelerator.prepare(loader_of(sampler, num_workers=int(not ranks)))
        seen, states = zip(
            *((b.tolist(), sampler.state_dict()) for _ in range(3) for b in loader), strict=True
        )
        assert (list(seen), len(loader)) == (EXPECTED, STEPS)
        for skips in (False, True):
            resumed = BatchSampler(LENGTHS, 400, **ranks)
            loader = accelerator.prepare(loader_of(resumed))
            resumed.load_state_dict(states[STEPS + 1])
            rest = accelerator.skip_first_batches(loader, 2) if skips else loader
            assert [batch.tolist() for batch in rest] == EXPECTED[STEPS + 2 : 2 * STEPS]
    assert covers_every_row_once(list(seen[:STEPS]))
    with pytest.raises(dryfit.Error, match="shards it for 2"):
        list(accelerator.prepare(loader_of(BatchSampler(LENGTHS, 400, rank=0, world_size=3))))
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    with pytest.raises(dryfit.Error, match="data-parallel"):
        list(prepare_data_loader(loader_of(BatchSampler(LENGTHS, 400)), torch_device_mesh=mesh))
    accelerator.dataloader_config.dispatch_batches = True
    with pytest.raises(dryfit.Error, match="dispatch_batches"):
        next(iter(accelerator.prepare(loader_of(BatchSampler(LENGTHS, 400)))))


def with_accelerates_checkpoints(folder):
    def prepare(is_stateful):
        config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=is_stateful)
        accelerator, sampler = (
            accelerate.Accelerator(cpu=True, dataloader_config=config),
            BatchSampler(LENGTHS, 400),
        )
        accelerator.register_for_checkpointing(sampler)
        return accelerator, accelerator.prepare(loader_of(sampler))

    for is_stateful in (False, True):
        accelerator, loader = prepare(is_stateful)
        list(loader)
        list(itertools.islice(loader, 2))
        accelerator.save_state(f"{folder}/{is_stateful}")
        dist.barrier()
        accelerator, loader = prepare(is_stateful)
        accelerator.load_state(f"{folder}/{is_stateful}")
        assert [batch.tolist() for _ in range(2) for batch in loader] == EXPECTED[STEPS + 2 :]


def with_trainer(folder):
    for kind in (StockTrainer, dryfit.transformers.Trainer):
        for done in (0, STEPS + 2):
            assert run_trainer(kind, f"{folder}/{kind.__name__}", done or None) == EXPECTED[done:]
            dist.barrier()


def with_lightning(folder):
    def run(resume=None, **options):
        loader, saving = loader_of(BatchSampler(LENGTHS, 400)), {"every_n_train_steps": 1}
        return run_lightning(folder, loader, resume, saving, strategy="ddp", devices=2, **options)

    with pytest.raises(TypeError, match="use_distributed_sampler=False"):
        run()
    as_sampler = DataLoader(torch.arange(len(LENGTHS)), sampler=BatchSampler(LENGTHS, 400), batch_size=None)
    with pytest.raises(dryfit.Error, match="use_distributed_sampler=False"):
        run_lightning(folder, as_sampler, strategy="ddp", devices=2, limit_val_batches=0)
    for done in (0, STEPS + 2):
        assert run(done or None, use_distributed_sampler=False) == EXPECTED[done:]


def run_all():
    folder = [tempfile.mkdtemp() if RANK == 0 else None]
    dist.broadcast_object_list(folder)
    ranks_with_different_costs_share_one_plan()
    ranks_with_different_seeds_are_refused()
    measuring_is_no_collective()
    with_accelerate()
    with_accelerates_checkpoints(*folder)
    with_trainer(*folder)
    with_lightning(*folder)
    dist.barrier()
    if RANK == 0:
        shutil.rmtree(*folder)
