"""`measure` on the CPU, and a cost's file."""

import copy
import json
import pickle
import random

import dryfit
import pytest
import torch
import transformers as hf
from sampled import cost_of
from torch import nn
from torch.profiler import profile


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, 16, max_norm=1), nn.BatchNorm1d(16)
        self.read = nn.Sequential(nn.Dropout(0.5), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4))

    def forward(self, tokens):
        return self.read(self.norm(self.embed(tokens).mT).mT)


def step_of(model):
    return lambda rows, length: model(torch.randint(50, (rows, length))).mean().backward()


def test_it_covers_what_the_allocator_sees():
    model = Tagger()
    cost = dryfit.measure(model, step_of(model), max_length=100)
    step_of(model)(2, 2)
    for rows, length in [(500, 12), (80, 100)]:
        with profile(profile_memory=True) as run:
            step_of(model)(rows, length)
        changes = [e for e in run.profiler.kineto_results.events() if e.name() == "[memory]"]
        peak = torch.tensor([e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0).max()
        assert 0.85 < peak / cost(rows, length) < 1


@pytest.mark.parametrize("fails", [False, True])
def test_it_leaves_no_trace(fails):
    model, temperature = Tagger().eval(), nn.Parameter(torch.ones(()))
    gradient = model.embed.weight.grad = torch.ones(50, 16)
    before, streams = copy.deepcopy(model.state_dict()), (torch.get_rng_state(), random.getstate())
    optimizer = torch.optim.Adam(model.parameters())

    def step(rows, length):
        assert model.training
        (model(torch.randint(50, (rows, length))).mean() * temperature * random.random()).backward()
        if fails:
            optimizer.step()

    if fails:
        with pytest.raises(dryfit.Error, match="must not step the optimizer"):
            dryfit.measure(model, step)
    else:
        dryfit.measure(model, step)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), streams[0])
    assert random.getstate() == streams[1]
    assert [p.grad is None for p in (*model.parameters(), temperature)] == [False] + [True] * 7
    assert model.embed.weight.grad is gradient
    assert gradient.eq(1).all()
    assert not any(module.training for module in model.modules())


def test_optimizer_state_is_counted_once_whether_or_not_it_exists():
    model = nn.Sequential(nn.Embedding(50, 100), nn.Linear(100, 950, bias=False))

    def copies_of_weights():
        cost = dryfit.measure(model, step_of(model), max_length=9)
        return round(cost._profile.resident_bytes / 400_000, 2)

    assert copies_of_weights() == 4
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    assert copies_of_weights() == 3
    optimizer = torch.optim.Adam(model.parameters())
    step_of(model)(1, 1)
    optimizer.step()
    assert copies_of_weights() == 4


def test_a_config_limits_the_lengths_and_a_mask_gets_padding():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = hf.RobertaForMaskedLM(hf.RobertaConfig(vocab_size=50, max_position_embeddings=66, **sizes))
    masks, lengths = [], []
    model.roberta.encoder.register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )

    def step(rows, length):
        lengths.append(length)
        tokens = torch.full((rows, length), 7)
        model(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss.backward()

    assert dryfit.measure(model, step)._profile.longest == 64
    assert max(lengths) <= 66
    assert masks
    assert all(mask is not None for mask in masks)
    with pytest.raises(dryfit.Error, match=r"failed near length .*past the end of a table"):
        dryfit.measure(model, step, max_length=200)


@pytest.mark.parametrize(("takes", "longest"), [(lambda n: n % 8 == 0, 2048), (lambda n: 40 < n < 300, 297)])
def test_a_model_that_takes_only_some_lengths(takes, longest):
    model = Tagger()

    def step(rows, length):
        assert takes(length)
        step_of(model)(rows, length)

    assert dryfit.measure(model, step)._profile.longest == longest


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda model, rows, length: model(torch.ones(rows, length).long()), "no gradient"),
        (lambda model, rows, length: step_of(model)(2, length), "that many rows"),
        (lambda model, rows, length: model(torch.ones(rows, length)), "failed near length.*indices"),
        (lambda model, rows, length: torch.empty(1 << 58), "One row .* doesn't fit"),
    ],
)
def test_a_wrong_step_is_named(step, message):
    model = Tagger()
    with pytest.raises(dryfit.Error, match=message):
        dryfit.measure(model, lambda rows, length: step(model, rows, length))


def test_a_cost_is_saved_whole(tmp_path):
    (tmp_path / "link.json").symlink_to("cost.json")
    cost_of(5).save(tmp_path / "cost.json")
    cost_of().save(tmp_path / "link.json")
    assert dryfit.Cost.load(tmp_path / "cost.json") == pickle.loads(pickle.dumps(cost_of())) != cost_of(5)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cost.json", "link.json"]
    with pytest.raises(dryfit.Error, match="Can't save"):
        cost_of().save(tmp_path / "missing" / "cost.json")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda fields: json.dumps(fields)[:-9], "EOF"),
        (lambda fields: json.dumps(fields | {"schema": 2, "new": 1}), "format 2.*Upgrade"),
        (lambda fields: json.dumps(fields | {"kind": "report"}), "`kind`"),
        (lambda fields: json.dumps(fields | {"resident_bytes": -1}), "-1"),
        (lambda fields: json.dumps(fields | {"lengths": []}), "lengths must rise"),
        (lambda fields: json.dumps(fields).replace("[2, ", "[1, "), "rows and bytes must rise"),
    ],
)
def test_a_bad_file_is_refused(edit, message, tmp_path):
    cost_of().save(path := tmp_path / "cost.json")
    path.write_text(edit(json.loads(path.read_text())))
    with pytest.raises(dryfit.Error, match=rf"cost\.json.*{message}"):
        dryfit.Cost.load(path)
