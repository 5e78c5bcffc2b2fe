"""`dryfit.chunk` against one whole batch."""

import copy
import dataclasses
import gc
import inspect
import pickle
import random
import weakref

import dryfit
import peft
import pytest
import torch
import transformers as hf
from reference import (
    TOLERANCE,
    Documents,
    contrastive,
    error,
    gradient_error,
    labelled,
    mean_pool,
    mlp,
    points,
    pretrained,
    shapes_seen,
    text,
    twin,
)
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


def assert_exact(model, loss_of, steps=2, tolerance=TOLERANCE, **options):
    whole = twin(model)
    assert dryfit.chunk(model, **options) is model
    for _ in range(steps):
        losses = [loss_of(side) for side in (model, whole)]
        torch.autograd.backward(losses)
        assert error(losses[:1], losses[1:]) < tolerance
        assert gradient_error(model, whole) < tolerance


def pairs(side="right"):
    def embed(model, batch):
        return mean_pool(model(**batch).last_hidden_state, batch["attention_mask"])

    return lambda model: contrastive(embed(model, text(side=side)), embed(model, text(11, 32, side, 1)))


def spread(model):
    outputs = model(points()[0])
    return contrastive(outputs, outputs.flip(0).square())


@pytest.mark.parametrize("limit", [{"max_rows": 1}, {"max_rows": 4}, {"max_tokens": 70}, {}], ids=str)
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", ["bert", "roberta", "t5", "gpt2", "llama"])
def test_a_contrastive_loss(name, side, limit):
    model = pretrained(name, hf.AutoModelForTextEncoding if name == "t5" else hf.AutoModel)
    assert_exact(model, pairs(side), **limit)


def test_vit():
    images = torch.randn(2, 7, 3, 16, 16)
    assert_exact(pretrained("vit"), lambda m: contrastive(*(m(x).pooler_output for x in images)), max_rows=3)


def test_an_lstm():
    words = text()
    inputs = words["input_ids"], words["attention_mask"].sum(1)
    assert_exact(Documents(), lambda model: contrastive(model(*inputs), model(*inputs).flip(0)), max_rows=3)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_causal_loss_over_joined_logits(side):
    batch = labelled("causal", side=side)
    labels = batch.pop("labels")

    def loss(model):
        return nn.functional.cross_entropy(model(**batch).logits[:, :-1].transpose(1, 2), labels[:, 1:])

    assert_exact(pretrained("llama", hf.AutoModelForCausalLM), loss, max_rows=3)


def test_padding_is_trimmed_and_outputs_have_the_whole_shape():
    model, batch = pretrained("bert", attn_implementation="eager"), text(width=32)
    options = {"output_hidden_states": True, "output_attentions": True}
    expected = model(**batch, **options)
    shapes = shapes_seen(model.get_input_embeddings())
    got = dryfit.chunk(model, max_tokens=64)(**batch, **options)
    assert max(rows * width for rows, width in shapes) <= 64
    assert sum(rows * width for rows, width in shapes) < 1.25 * batch["attention_mask"].sum()
    assert type(got) is type(expected)
    assert [a.shape for a in got.attentions] == [a.shape for a in expected.attentions]
    real = batch["attention_mask"].bool()
    assert error([s[real] for s in got.hidden_states], [s[real] for s in expected.hidden_states]) < TOLERANCE
    assert error([got.pooler_output], [expected.pooler_output]) < TOLERANCE


@pytest.mark.parametrize("max_rows", [1, 2, 3])
def test_rows_need_not_be_the_first_dimension_of_an_output(max_rows):
    def loss(model):
        outputs, (state, cell) = model(torch.linspace(-1, 1, 84).view(7, 2, 6))
        return contrastive(state[0] + outputs[:, 0], cell[1])

    assert_exact(nn.LSTM(6, 2, num_layers=2, batch_first=True), loss, max_rows=max_rows)


def test_an_output_as_wide_as_its_longest_row():
    class Tagger(Documents):
        def forward(self, words, lengths):
            packed = pack_padded_sequence(self.words(words), lengths, True, enforce_sorted=False)
            return pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0]

    ids, mask = text().values()
    assert_exact(Tagger(), lambda model: model(ids, mask.sum(1)).mean(1).exp().sum(), max_rows=3)


@dataclasses.dataclass
class Result:
    vectors: dict
    score: torch.Tensor
    scale: torch.Tensor
    names: list
    note: str


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.scale = mlp(), nn.Parameter(torch.ones(()))

    def forward(self, views, offsets, names, *, gain):
        first, second = (self.body(view.mul_(gain)) + offsets for view in views["pair"])
        score = first[:, :1].squeeze()
        return Result({"first": first, "rest": [second]}, score, self.scale.exp(), names, "hello")


@pytest.mark.parametrize("max_rows", [1, 3])
def test_nested_inputs_and_outputs(max_rows):
    def loss(model):
        views = {"pair": (points()[0], points(seed=1)[0])}
        result = model(views, torch.arange(4.0), list("abcdefghij"), gain=2)
        assert (result.names, result.note, result.score.shape) == (list("abcdefghij"), "hello", (10,))
        return (
            contrastive(result.vectors["first"], result.vectors["rest"][0]) * result.scale + result.score[3]
        )

    assert_exact(Nested(), loss, max_rows=max_rows)


def test_an_unbatched_argument_stays_so_when_the_batch_shrinks_to_its_length():
    model = dryfit.chunk(Nested(), max_rows=2)
    for rows in (10, 4):
        result = model({"pair": [points(rows)[0]] * 2}, torch.arange(4.0), [""] * rows, gain=1)
        assert error([result.vectors["first"]], [model.body(points(rows)[0]) + torch.arange(4.0)]) < TOLERANCE


def test_inputs_get_their_gradient():
    model = nn.Sequential(nn.Linear(6, 6), mlp().requires_grad_(False))
    whole = twin(model)
    dryfit.chunk(model[1], max_rows=3)
    torch.autograd.backward([spread(model), spread(whole)])
    assert gradient_error(model, whole) < TOLERANCE


def test_lora():
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    assert_exact(peft.get_peft_model(pretrained("llama"), config), pairs(), max_rows=3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_that_checkpoints_itself(reentrant):
    model = pretrained("bert")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_exact(model, pairs(), memory="1MiB")


def test_autocast_adds_the_pieces_in_full_precision():
    inputs = points(2000)[0]

    def loss(model):
        with torch.autocast("cpu", torch.bfloat16):
            return model(inputs).float().square().mean()

    assert_exact(mlp(), loss, steps=1, tolerance=4e-3, max_rows=4)


def test_a_grad_scaler_over_several_steps():
    models = [dryfit.chunk(mlp(), max_rows=3), mlp()]
    for model in models:
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu")
        for _ in range(3):
            scaler.scale(spread(model)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert error(*(model.parameters() for model in models)) < TOLERANCE


def test_second_derivatives_and_a_retained_graph():
    def loss(model):
        inputs = points()[0].requires_grad_()
        outputs = model(inputs).square().sum()
        (slopes,) = torch.autograd.grad(outputs, inputs, create_graph=True)
        return outputs + slopes.square().sum()

    assert_exact(mlp(), loss, max_rows=3)


@pytest.mark.parametrize("limit", [{"max_rows": 3}, {}], ids=str)
def test_backward_sees_the_masks_of_the_forward(limit):
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(50))

        def forward(self, inputs):
            return nn.functional.dropout(inputs, 0.5) * random.uniform(1, 2) * self.weight

    model = dryfit.chunk(Noisy(), **limit)
    for _ in range(3):
        model.zero_grad()
        outputs = model(torch.ones(10, 50))
        streams = torch.get_rng_state(), random.getstate()
        outputs.sum().backward()
        assert torch.allclose(model.weight.grad, outputs.sum(0))
        assert len({tuple(row.bool().tolist()) for row in outputs}) == 10
        assert torch.equal(torch.get_rng_state(), streams[0])
        assert random.getstate() == streams[1]


def test_what_fits_is_not_recomputed_once_a_step_was_seen():
    model = dryfit.chunk(mlp())
    shapes, recomputed = shapes_seen(model[0]), []
    for _ in range(3):
        loss = spread(model) + spread(model)
        shapes.clear()
        loss.backward()
        recomputed.append(sum(rows for rows, _ in shapes))
    assert recomputed == [20, 0, 0]


def test_no_more_than_the_limit_is_kept():
    model = dryfit.chunk(mlp(), max_rows=5)
    spread(model).backward()
    loss = spread(model) + spread(model)
    shapes = shapes_seen(model[0])
    loss.backward()
    assert shapes == [(5, 6)] * 3


def test_a_finished_step_frees_its_tensors_without_the_garbage_collector():
    model, seen = dryfit.chunk(mlp(), max_rows=3), []
    model[0].register_forward_hook(lambda _, args, output: seen.extend(map(weakref.ref, (*args, output))))
    gc.collect()
    gc.disable()
    try:
        for runs_backward in (True, True, False):
            outputs = model(points()[0])
            seen.append(weakref.ref(outputs))
            if runs_backward:
                outputs.sum().backward()
            del outputs
            assert not any(reference() is not None for reference in seen)
    finally:
        gc.enable()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    model, batch = pretrained("bert"), text()
    expected = model(**batch).pooler_output
    with mode():
        got = dryfit.chunk(model, max_rows=3)(**batch).pooler_output
    assert not got.requires_grad
    assert error([got], [expected]) < TOLERANCE


def test_generate():
    model, batch = pretrained("llama", hf.AutoModelForCausalLM).eval(), text(side="left")
    expected = model.generate(**batch, max_new_tokens=4)
    assert torch.equal(dryfit.chunk(model, max_rows=3).generate(**batch, max_new_tokens=4), expected)


def test_it_is_still_the_same_module(tmp_path):
    model = pretrained("bert")
    keys, signature, calls = list(model.state_dict()), inspect.signature(model.forward), []
    model.register_forward_hook(lambda _, args, output: calls.append(len(output.pooler_output)))
    dryfit.chunk(dryfit.chunk(model, max_rows=5), max_rows=2)(**text())
    assert (list(model.state_dict()), inspect.signature(model.forward), calls) == (keys, signature, [11])
    model.save_pretrained(tmp_path)
    assert error(hf.AutoModel.from_pretrained(tmp_path).parameters(), model.parameters()) == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_chunked_and_trains_itself(duplicate):
    original, whole = dryfit.chunk(mlp(), max_rows=3), mlp()
    spread(original)
    model = duplicate(original)
    shapes = shapes_seen(model[0])
    torch.autograd.backward([spread(model), spread(whole)])
    assert gradient_error(model, whole) < TOLERANCE
    assert max(shapes) == (3, 6)
    assert all(parameter.grad is None for parameter in original.parameters())


@pytest.mark.parametrize("is_inside", [False, True])
def test_torch_compile(is_inside):
    inner, whole = mlp(), mlp()
    if is_inside:
        model = dryfit.chunk(torch.compile(inner, backend="aot_eager"), max_rows=4)
    else:
        model = torch.compile(dryfit.chunk(inner, max_rows=4), backend="aot_eager")
    for _ in range(2):
        torch.autograd.backward([spread(model), spread(whole)])
    assert gradient_error(inner, whole) < TOLERANCE


def test_a_chunked_module_inside_another():
    model, whole = nn.Sequential(nn.Linear(6, 6), mlp()), nn.Sequential(nn.Linear(6, 6), mlp())
    whole.load_state_dict(model.state_dict())
    dryfit.chunk(model[1], max_rows=2)
    dryfit.chunk(model, max_rows=5)
    for _ in range(2):
        torch.autograd.backward([spread(model), spread(whole)])
    assert gradient_error(model, whole) < TOLERANCE


def test_the_caller_may_reuse_its_input_before_backward():
    def loss(model):
        buffer = points()[0]
        outputs = model(buffer if "forward" in vars(model) else buffer.clone())
        buffer.zero_()
        return outputs.square().sum()

    assert_exact(mlp(), loss, max_rows=3)


def test_a_pickle_of_format_1_loads():
    stand_in = pickle.loads(b"cdryfit.training.chunk\nChunkedForward\n)\x81.")
    model, limits = mlp(), {"memory": None, "max_tokens": None, "max_rows": 3}
    state = {"format": 1, "module": model, "inner": None, "trim": True, "left_out": (), "limits": limits}
    stand_in.__setstate__(state)
    shapes = shapes_seen(model[0])
    stand_in(points()[0])
    assert max(shapes) == (3, 6)
    with pytest.raises(dryfit.Error, match="newer dryfit"):
        stand_in.__setstate__({"format": 2})


def test_a_piece_may_be_recomputed_a_part_at_a_time(monkeypatch):
    from dryfit.training.chunking.tape import Tape

    recompute, runs = Tape.recompute, []
    monkeypatch.setattr(Tape, "recompute", lambda tape, most=0: runs.append(recompute(tape, 30_000)))
    assert_exact(pretrained("bert"), pairs(), steps=1, max_rows=6)
    assert len(runs) > 12
