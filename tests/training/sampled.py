"""Rows, costs and models that the sampler's tests share. A row's value is its index."""

import dryfit
import lightning as L
import torch
import transformers as hf
from dryfit import _core
from torch import nn
from torch.utils.data import DataLoader

LENGTHS = [row * row % 61 for row in range(101)]


def cost_of(per_token=100, is_saved=True):
    readings = [(rows, length, rows * length * per_token) for rows in (1, 2) for length in (1, 2000)]
    return dryfit.Cost(_core.Profile.fit("cpu", 50_000, 0, readings), is_saved=is_saved)


def batches_of(sampler, epoch):
    sampler.set_epoch(epoch)
    return list(sampler)


def epochs_of(count=3, **ranks):
    sampler = dryfit.BatchSampler(LENGTHS, 400, **ranks)
    return [batch for epoch in range(count) for batch in batches_of(sampler, epoch)]


def loader_of(sampler, kind=DataLoader, **options):
    return kind(range(len(LENGTHS)), batch_sampler=sampler, **options)


class Recorder(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))
        self.seen = []

    def forward(self, rows):
        return {"loss": (self.weight * rows).mean()}


class StockTrainer(hf.Trainer):
    def get_train_dataloader(self):
        sampler = dryfit.BatchSampler(LENGTHS, 400)
        loader = DataLoader(self.train_dataset, batch_sampler=sampler, collate_fn=self.data_collator)
        return self.accelerator.prepare(loader)


def run_trainer(kind, folder, resume=None, sampler=None, **arguments):
    """The batches of three epochs, with a checkpoint at every step."""
    seen = []

    class Watched(kind):
        def training_step(self, model, inputs, *args, **kwargs):
            seen.append(inputs["rows"].tolist())
            return super().training_step(model, inputs, *args, **kwargs)

    arguments = hf.TrainingArguments(folder, use_cpu=True, save_steps=1, disable_tqdm=True, **arguments)
    rows = [{"rows": row, "unused": "text"} for row in range(len(LENGTHS))]
    if kind is StockTrainer:
        trainer = Watched(Recorder(), arguments, train_dataset=rows)
    else:
        sampler = sampler or dryfit.BatchSampler(LENGTHS, 400)
        trainer = Watched(Recorder(), arguments, train_dataset=rows, batch_sampler=sampler)
    trainer.train(resume and f"{folder}/checkpoint-{resume}")
    return seen


class Lit(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.recorder = Recorder()

    def training_step(self, rows):
        self.recorder.seen.append(rows.tolist())
        return self.recorder(rows)

    def validation_step(self, rows):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def run_lightning(folder, loader, resume=None, saving=None, **options):
    """The batches of three epochs. Checkpoints are named for their step."""
    saver = L.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, auto_insert_metric_name=False, **saving or {}
    )
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    trainer, model = L.Trainer(accelerator="cpu", max_epochs=3, callbacks=saver, **quiet, **options), Lit()
    validation = loader_of(dryfit.BatchSampler(LENGTHS, 4000, shuffle=False))
    trainer.fit(model, loader, validation, ckpt_path=resume and f"{folder}/{resume}.ckpt")
    return model.recorder.seen
