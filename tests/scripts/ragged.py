"""Loops over rows of 8 to 40 tokens and one of 40,000, which doesn't fit in 1 GiB: `ragged.py LOOP`."""

import argparse
import itertools
import random

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

parser = argparse.ArgumentParser()
parser.add_argument("loop")
parser.add_argument("--rows", type=int, default=2400)
parser.add_argument("--long-row", type=int, default=1803)
parser.add_argument("--long-evaluation-row", type=int)
parser.add_argument("--max-steps", type=int, default=-1)
parser.add_argument("--evaluate-every", type=int)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--shuffle", choices=["seeded", "unseeded"])
parser.add_argument("--stream", action="store_true")
options = parser.parse_args()
if options.shuffle != "unseeded":
    torch.manual_seed(0)


def rows(count, long_row):
    draw = random.Random(count)
    return [[1] * (40_000 if index == long_row else draw.randint(8, 40)) for index in range(count)]


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.data[worker.id :: worker.num_workers] if worker else self.data)


def collate(batch):
    ids = pad_sequence([torch.tensor(row) for row in batch], batch_first=True)
    return {"input_ids": ids, "labels": torch.zeros(len(batch), dtype=torch.long)}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.decide = nn.Embedding(4, 1024), nn.Linear(1024, 2)

    def forward(self, input_ids, labels):
        logits = self.decide(self.embed(input_ids).tanh().mean(1))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


training, held_out = rows(options.rows, options.long_row), rows(64, options.long_evaluation_row)
training = Stream(training) if options.stream else training


def loader():
    shuffle = bool(options.shuffle)
    return DataLoader(training, 8, shuffle, collate_fn=collate, num_workers=options.workers, pin_memory=True)


def loss_of(model, batch):
    return model(**{name: tensor.cuda() for name, tensor in batch.items()})["loss"]


def evaluate(model):
    model.eval()
    with torch.no_grad():
        for batch in DataLoader(held_out, 8, collate_fn=collate):
            loss_of(model, batch)
    model.train()


def plain():
    model, step = Model().cuda(), 0
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(1000):
        for index, batch in enumerate(loader(), 1):
            loss_of(model, batch).backward()
            if index % options.accumulate:
                continue
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if options.evaluate_every and step % options.evaluate_every == 0:
                evaluate(model)
            if step == options.max_steps:
                return
        if not options.evaluate_every:
            evaluate(model)


def by_steps():
    model = Model().cuda()
    optimizer = torch.optim.Adam(model.parameters())
    batches = itertools.chain.from_iterable(loader() for _ in itertools.count())
    for step in range(options.max_steps):
        if options.evaluate_every and step and not step % options.evaluate_every:
            evaluate(model)
        for _ in range(options.accumulate):
            loss_of(model, next(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()


def accelerated():
    from accelerate import Accelerator

    accelerator, model = Accelerator(gradient_accumulation_steps=options.accumulate), Model()
    model, optimizer, batches = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader())
    limit = options.max_steps * options.accumulate if options.max_steps > 0 else None
    for batch in itertools.islice(batches, limit):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()


def trainer():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "out",
        max_steps=options.max_steps,
        gradient_accumulation_steps=options.accumulate,
        eval_strategy="steps" if options.evaluate_every else "epoch",
        eval_steps=options.evaluate_every,
        train_sampling_strategy="random" if options.shuffle else "sequential",
        dataloader_num_workers=options.workers,
        remove_unused_columns=False,
        report_to=[],
    )
    Trainer(Model(), arguments, collate, training, held_out).train()


def lightning():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch, index):
            loss = self.model(**batch)["loss"]
            self.log("loss", loss, batch_size=8, on_epoch=True)
            return loss

        def validation_step(self, batch, index):
            self.model(**batch)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            schedule = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=100)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    lightning.Trainer(
        max_epochs=1000,
        max_steps=options.max_steps,
        accumulate_grad_batches=options.accumulate,
        val_check_interval=options.evaluate_every and options.evaluate_every * options.accumulate,
        check_val_every_n_epoch=None if options.evaluate_every else 1,
    ).fit(Task(), loader(), DataLoader(held_out, 8, collate_fn=collate))


globals()[options.loop]()
