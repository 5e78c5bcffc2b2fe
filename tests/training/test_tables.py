"""Embedding tables, whose gradient `chunk` makes once for all pieces."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor

import dryfit
import pytest
import torch
from dryfit.training.chunking import tables
from reference import TOLERANCE, VOCAB, error, gradient_error, text, twin
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

WIDTH = 8


class StopGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        return None


class Words(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.mix = nn.Embedding(VOCAB, WIDTH, **options), nn.Linear(WIDTH, WIDTH)

    def forward(self, ids, how="plain"):
        vectors = (
            checkpoint(self.table, ids, use_reentrant=False) if how == "checkpointed" else self.table(ids)
        )
        if how == "stopped":
            vectors = StopGradient.apply(vectors)
        if how == "twice":
            vectors = vectors * self.table(ids.flip(1).int())
        if how == "tied":
            vectors = (vectors @ self.table.weight.T)[..., :WIDTH]
        return self.mix(vectors).tanh().mean(1)


def ids(seed=0, rows=11):
    return text(rows, 6, seed=seed)["input_ids"]


def two_calls(model):
    return (model(ids()) * model(ids(1))).sum()


def both(max_rows=3, **options):
    return dryfit.chunk(Words(**options), max_rows=max_rows), Words(**options)


def test_one_whole_gradient_is_made_for_all_pieces_and_calls():
    model, losses = both()[0], []
    for _ in range(3):
        losses.append(two_calls(model))
        with profile() as profiler:
            losses[-1].backward()
        assert sum(event.name == "aten::embedding_dense_backward" for event in profiler.events()) == 1


@pytest.mark.parametrize("seed", range(60))
def test_any_calls_in_any_backward_or_none(seed):
    draw = random.Random(seed)
    kinds = ["plain", "plain", "plain", "twice", "tied", "stopped", "checkpointed"]
    calls = [(draw.choice(kinds), draw.randint(1, 12), draw.randint(0, 2)) for _ in range(draw.randint(1, 5))]
    order, padding_idx, is_retained = draw.sample([1, 2], 2), draw.choice([None, 0, -1]), draw.random() < 0.2
    models = both(padding_idx=padding_idx)
    for model in models:
        for _ in range(2):
            losses = [
                (model(ids(n, rows), how).exp().sum(), when) for n, (how, rows, when) in enumerate(calls)
            ]
            for turn in order:
                outside = model.table.weight.square().sum() / 100 + model.mix(torch.ones(WIDTH)).sum()
                loss = outside + sum(loss for loss, when in losses if when == turn)
                loss.backward(retain_graph=is_retained)
    assert gradient_error(*models) < TOLERANCE
    assert error(*([model.table.weight.grad] for model in models)) < TOLERANCE


@pytest.mark.parametrize("options", [{"sparse": True}, {"max_norm": 1.0}], ids=str)
def test_a_tables_options(options):
    models = both(**options)
    for model in models:
        for _ in range(2):
            two_calls(model).backward()
    assert gradient_error(*models) < TOLERANCE
    assert error(*(model.parameters() for model in models)) < TOLERANCE
    assert len({model.table.weight.grad.layout for model in models}) == 1


def test_a_step_before_backward_is_noticed_in_a_table_with_max_norm():
    model = both(max_norm=1.0)[0]
    loss = two_calls(model)
    torch.optim.SGD(model.table.parameters(), 0.1).step()
    with pytest.raises(dryfit.Error, match="changed in place"):
        loss.backward()


def test_hooks_and_autograd_grad_get_the_whole_gradient_once():
    seen = []
    for model in both():
        model.table.weight.register_hook(seen.append)
        seen.extend(torch.autograd.grad(two_calls(model), [model.table.weight]))
        two_calls(model).backward(inputs=[model.mix.weight])
        assert model.table.weight.grad is None
    assert len(seen) == 4
    assert error(seen[:2], seen[2:]) < TOLERANCE


def test_two_modules_that_share_a_table():
    pair = nn.ModuleList([Words(), Words()])
    pair[1].table = pair[0].table
    whole = twin(pair)
    for rows, module in enumerate(pair, 2):
        dryfit.chunk(module, max_rows=rows)
    for first, second in (pair, whole):
        (first(ids()) * second(ids(1))).sum().backward()
    assert gradient_error(pair, whole) < TOLERANCE


def test_a_later_call_that_backward_reaches_last():
    models = both()
    for model in models:
        two_calls(model).backward()
        first = model(ids())
        # A new thread numbers its nodes from 0, so they wait for all others.
        with ThreadPoolExecutor(1) as pool:
            second = pool.submit(model, ids(1)).result()
        (first * second).sum().backward()
    assert gradient_error(*models) < TOLERANCE


def test_a_failed_backward_leaves_nothing_for_the_next():
    def fail(_):
        raise ZeroDivisionError

    model, whole = both()
    first, second = model(ids()), model(ids(1))
    failing = first.clone()
    # It is reached after the second call's pieces.
    failing.grad_fn._set_sequence_nr(first.grad_fn._sequence_nr())
    failing.register_hook(fail)
    with pytest.raises(ZeroDivisionError):
        (failing * second).sum().backward()
    model.zero_grad()
    first.sum().backward()
    whole(ids()).sum().backward()
    assert gradient_error(model, whole) < TOLERANCE


@pytest.mark.parametrize("runs_backward", [False, True])
def test_the_lookups_go_with_their_graph(runs_backward):
    gc.disable()
    try:
        model = both()[0]
        loss, key = two_calls(model), id(model.table.weight)
        if runs_backward:
            loss.backward()
        assert key in tables._open
        del loss
        assert key not in tables._open
    finally:
        gc.enable()
