"""What can't be split exactly runs whole, or gets an error that names it. `verify` finds the rest."""

import itertools
import random

import dryfit
import numpy
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from reference import (
    TOLERANCE,
    contrastive,
    cross_entropy,
    error,
    gradient_error,
    labelled,
    mean_pool,
    mlp,
    own_loss,
    points,
    pretrained,
    text,
    twin,
)
from torch import nn


class Centre(nn.Module):
    def forward(self, inputs):
        return inputs - inputs.mean(0)


class Patches(nn.Module):
    """Takes all rows' patches in one tensor, and each row's number of them."""

    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, counts, items):
        return torch.stack([part.mean(0) for part in self.body(items).split(counts.tolist())])


def patches():
    return torch.tensor([3, 1, 2, 4, 2]), points(12)[0], points(5)[1]


def spectral():
    model = mlp()
    nn.utils.parametrizations.spectral_norm(model[0])
    model[0].parametrizations.weight.original.data.normal_()
    return model


def words(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(4, 6, **options), nn.Tanh(), nn.Linear(6, 4))
    model[2].weight = model[0].weight
    return model


def through_chunk(model, batch, **limit):
    cross_entropy(dryfit.chunk(model, **limit))(batch).backward()


def through_backward(model, batch, **limit):
    dryfit.backward(cross_entropy(model), batch, model=model, **limit)


@pytest.mark.parametrize("train", [through_chunk, through_backward])
@pytest.mark.parametrize(
    ("make", "batch", "message"),
    [
        (lambda: mlp(nn.BatchNorm1d(16)), points(), "`1` is a BatchNorm1d.*eval mode"),
        (lambda: mlp(nn.BatchNorm1d(16, track_running_stats=False)).eval(), points(), "BatchNorm1d"),
        (spectral, points(), "updates the buffer `0.parametrizations"),
        (lambda: words(scale_grad_by_freq=True), (points()[1],) * 2, "`0` divides.*scale_grad_by_freq"),
        (lambda: words(max_norm=1.0), (points()[1],) * 2, "`0` shortens.*max_norm"),
        (Patches, patches(), "flattened together.*one entry per row"),
    ],
)
def test_coupled_rows_run_whole_or_are_refused(train, make, batch, message):
    with pytest.raises(dryfit.Error, match=message):
        train(make(), batch, max_rows=3)
    for limit in ({}, {"max_rows": 10}):
        model, whole = make(), make()
        cross_entropy(whole)(batch).backward()
        train(model, batch, **limit)
        assert gradient_error(model, whole) < TOLERANCE
        assert all(map(torch.equal, model.buffers(), whole.buffers()))


@pytest.mark.parametrize("train", [through_chunk, through_backward])
def test_batch_norm_in_eval_mode_splits(train):
    model, whole = (mlp(nn.BatchNorm1d(16).eval()) for _ in range(2))
    cross_entropy(whole)(points()).backward()
    train(model, points(), max_rows=3)
    assert gradient_error(model, whole) < TOLERANCE


def test_recomputing_a_one_row_call_updates_no_statistics():
    models = [nn.Sequential(nn.Conv1d(2, 3, 1, bias=False), nn.BatchNorm1d(3), nn.Tanh())]
    models.append(dryfit.chunk(twin(models[0])))
    for model in models:
        sum(model(row.view(1, 2, 3)).exp().sum() for row in points()[0]).backward()
    assert gradient_error(*models) < TOLERANCE
    assert all(map(torch.equal, *(model.buffers() for model in models)))


def test_a_warning_comes_long_before_the_batch_that_does_not_fit():
    with pytest.warns(UserWarning, match=r"whole while it fits.*BatchNorm"):
        through_backward(mlp(nn.BatchNorm1d(16)), points())


def test_chunk_notices_rows_that_mix_even_with_dropout():
    with pytest.raises(dryfit.Error, match="depends on the other rows"):
        through_chunk(mlp(Centre(), nn.Dropout()), points(), max_rows=4)


def test_a_tensor_that_should_have_been_split_is_named():
    class Indexed(Patches):
        def forward(self, bias, owners, items):
            return bias.index_add(0, owners, self.body(items))

    batch = torch.zeros(5, 4), torch.arange(12) % 5, points(12)[0], points(5)[1]
    with pytest.raises(dryfit.Error, match="has 12 entries for 5 rows"):
        through_backward(Indexed(), batch, max_rows=3)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"use_cache": True}, "key-value cache.*use_cache=False"),
        (labelled("causal"), "loss.*dryfit.backward"),
    ],
)
@pytest.mark.parametrize("max_rows", [1, 4])
def test_outputs_that_cannot_be_joined(extra, message, max_rows):
    model, batch = pretrained("llama", hf.AutoModelForCausalLM), {**text(), **extra}
    expected = model(**batch)
    with pytest.raises(dryfit.Error, match=message):
        dryfit.chunk(model, max_rows=max_rows)(**batch)
    assert error([dryfit.chunk(model)(**batch)[0]], [expected[0]]) < TOLERANCE


@pytest.mark.parametrize("in_config", [False, True])
def test_the_auxiliary_loss_of_a_mixture_of_experts(in_config):
    model = pretrained(
        "mixtral", hf.AutoModelForCausalLM, output_router_logits=in_config, router_aux_loss_coef=1.0
    )
    whole, batch, options = (
        twin(model),
        labelled("causal"),
        {} if in_config else {"output_router_logits": True},
    )
    with pytest.raises(dryfit.Error, match=r"auxiliary loss.*output_router_logits=False"):
        dryfit.backward(lambda piece: model(**piece, **options).loss, batch, model=model, max_rows=4)
    whole(**batch, **options).loss.backward()
    dryfit.backward(lambda piece: model(**piece, **options).loss, batch, model=model)
    assert gradient_error(model, whole) < TOLERANCE


def test_a_mixture_of_experts_splits_without_that_loss():
    model = pretrained("mixtral", hf.AutoModelForCausalLM)
    assert dryfit.verify(own_loss(model), labelled("causal"), model=model) < TOLERANCE


@pytest.mark.parametrize("max_rows", [1, 2, 5])
def test_in_batch_negatives_are_sent_to_chunk(max_rows):
    model, batch = mlp(), (points()[0], points(seed=1)[0])
    with pytest.raises(dryfit.Error, match=r"compares each row.*dryfit\.chunk"):
        dryfit.backward(lambda b: contrastive(*map(model, b)), batch, model=model, max_rows=max_rows)


def test_labels_that_happen_to_count_up_are_not_in_batch_negatives():
    model, batch = nn.Linear(6, 2), (points()[0], torch.eye(2).repeat(5, 1))
    whole = twin(model)
    F.cross_entropy(whole(batch[0]), batch[1].argmax(1)).backward()
    dryfit.backward(lambda b: F.cross_entropy(model(b[0]), b[1].argmax(1)), batch, model=model, max_rows=2)
    assert gradient_error(model, whole) < TOLERANCE


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: F.cross_entropy(x, y, reduction="sum"),
        lambda x, _: F.mse_loss(x, x.detach() + 1).sqrt(),
        lambda x, _: F.mse_loss(x, torch.randn_like(x), reduction="sum") - 0.5 * x.square().sum(),
    ],
)
def test_a_loss_that_is_plainly_no_mean(loss):
    model = mlp()
    with pytest.raises(dryfit.Error, match="pieces need a mean"):
        dryfit.backward(lambda batch: loss(model(batch[0]), batch[1]), points(), model=model, max_rows=3)


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_a_summed_ctc_loss(zero_infinity):
    def loss(batch, reduction):
        scores = model(batch).log_softmax(-1).transpose(0, 1) + torch.rand(()) * 0
        targets = torch.tensor([[1, 2]] * len(batch))
        return F.ctc_loss(scores, targets, [5] * len(batch), [2] * len(batch), 0, reduction, zero_infinity)

    model, whole, batch = mlp(), mlp(), points(50)[0].view(10, 5, 6)
    with pytest.raises(dryfit.Error, match="ctc_loss_reduction"):
        dryfit.backward(lambda piece: loss(piece, "sum"), batch, model=model, max_rows=3)
    dryfit.backward(lambda piece: loss(piece, "mean"), batch, model=model, max_rows=3)
    model, split = whole, model
    loss(batch, "mean").backward()
    assert gradient_error(split, whole) < TOLERANCE


def dice(scores, labels):
    guesses, truth = scores.softmax(1)[:, 0], (labels < 2).float()
    return 1 - 2 * (guesses * truth).sum() / (guesses.sum() + truth.sum())


def pairwise_sigmoid(scores, _):
    signs = 2 * torch.eye(len(scores)) - 1
    return -F.logsigmoid(signs * (scores[:, :2] @ scores[:, 2:].T)).sum(1).mean()


@pytest.mark.parametrize(
    "loss",
    [
        dice,
        pairwise_sigmoid,
        lambda x, _: torch.cdist(x, x + 1).amax(1).mean(),
        lambda x, _: x.square().sum(),
        lambda x, y: F.cross_entropy(x, y) * len(y),
        lambda x, y: F.cross_entropy(x, y) / (0.3 + y.double().mean().item()),
        lambda x, _: (x[:, 0] / x[:, 1].std()).mean(),
        lambda x, y: (x[:, 0] * (y - y.float().mean())).mean(),
        lambda x, y: F.cross_entropy(x, y) / (1 + y.float().mean()),
        lambda x, _: F.triplet_margin_loss(x, x + 1, x.roll(1, 0)),
        lambda x, y: F.cross_entropy(x, y, reduction="sum") / 10,
        lambda x, y: F.cross_entropy(x, y) + x.abs().sum() / 10,
        lambda x, y: F.mse_loss(x[:, 0], (y - y.float().mean()) / (y.float().std() + 1e-8)),
        lambda x, y: F.l1_loss(x[:, 0], y / (y.max() + 1)),
        lambda x, y: F.binary_cross_entropy_with_logits(x[:, 0], y / 3, pos_weight=1 + y.float().mean()),
        lambda x, y: F.binary_cross_entropy_with_logits(x[:, 0], y / 3, weight=y / (y.sum() + 1)),
    ],
)
def test_two_rows_show_a_loss_that_is_no_mean(loss):
    model, whole = (mlp(nn.Dropout()) for _ in range(2))
    with pytest.raises(dryfit.Error, match="two rows together"):
        dryfit.backward(lambda batch: loss(model(batch[0]), batch[1]), points(), model=model, max_rows=3)
    assert all(parameter.grad is None for parameter in model.parameters())
    model, batch = twin(whole), points()
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="whole while it fits"):
        dryfit.backward(lambda piece: loss(model(piece[0]), piece[1]), batch, model=model)
    torch.manual_seed(0)
    loss(whole(batch[0]), batch[1]).backward()
    assert gradient_error(model, whole) < TOLERANCE


@pytest.mark.parametrize(
    "noise",
    [
        lambda: 0,
        lambda: torch.rand(()),
        random.random,
        numpy.random.rand,
        random.Random(0).random,
        itertools.count().__next__,
    ],
)
def test_two_rows_clear_a_mean_that_the_graph_does_not_show(noise):
    def loss(batch):
        penalty = F.mse_loss(model[0].weight, torch.zeros(16, 6), reduction="sum")
        return model(batch).square().sum(1).mean(0) + noise() + penalty

    model, batch = mlp(), points()[0]
    model.register_buffer("expanded", torch.arange(5.0).expand(4, 5))
    dryfit.backward(loss, batch, model=model, max_rows=3)
    model, split = mlp(), model
    loss(batch).backward()
    assert gradient_error(split, model) < TOLERANCE


@pytest.mark.parametrize("penalty", [torch.square, torch.abs])
def test_a_written_out_loss_whose_target_is_centred_on_the_batch(penalty):
    def loss(batch):
        return penalty(model(batch[0]) - (batch[1] - batch[1].mean(0))).mean()

    model, inputs = mlp(), points()[0]
    with pytest.raises(dryfit.Error, match="two rows together"):
        dryfit.backward(loss, (inputs, inputs[:, :4]), model=model, max_rows=3)


def test_class_weights_counted_from_the_batch():
    def loss(batch):
        scores = model(batch[0]).transpose(1, 2)
        return F.cross_entropy(scores, batch[1], weight=1 / batch[1].flatten().bincount(minlength=4))

    model, (inputs, labels) = mlp(), points(400)
    with pytest.raises(dryfit.Error, match=r"two rows together.*statistics"):
        dryfit.backward(loss, (inputs.view(10, 40, 6), labels.view(10, 40)), model=model, max_rows=3)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: F.l1_loss(x[:, 0], y.float().log1p()),
        lambda x, y: F.mse_loss(x[:, 0], y / 3),
        lambda x, y: F.binary_cross_entropy_with_logits(x[:, 0], y / 3, pos_weight=torch.tensor(3.0)),
        lambda x, y: F.cross_entropy(x, y, weight=torch.arange(1.0, 5)),
    ],
)
def test_fixed_weights_and_targets_made_row_by_row_are_split(loss):
    model, whole, batch = mlp(), mlp(), points()
    dryfit.backward(lambda piece: loss(model(piece[0]), piece[1]), batch, model=model, max_rows=3)
    loss(whole(batch[0]), batch[1]).backward()
    assert gradient_error(model, whole) < TOLERANCE


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("needs_autocast", [False, True])
def test_two_rows_are_compared_without_autocast_where_they_can_be(is_inside, needs_autocast):
    def train(loss):
        def loss_fn(batch):
            with torch.autocast("cpu", enabled=is_inside or torch.is_autocast_enabled("cpu")):
                return loss(model(batch[0].bfloat16() if needs_autocast else batch[0]).float(), batch[1])

        model = mlp()
        with torch.autocast("cpu", enabled=not is_inside):
            dryfit.backward(loss_fn, points(), model=model, max_rows=3)
            assert torch.is_autocast_enabled("cpu") is not is_inside
        return model

    whole = mlp()
    whole(points()[0]).square().sum(1).mean(0).backward()
    assert gradient_error(train(lambda x, _: x.square().sum(1).mean(0)), whole) < 0.02
    coupling = 1 if needs_autocast else 0.01
    with pytest.raises(dryfit.Error, match="two rows together"):
        train(lambda x, y: F.cross_entropy(x, y) * len(y) ** coupling * x.new_ones(()))


def test_an_initial_state_with_its_rows_second_is_named():
    model = dryfit.chunk(nn.GRU(6, 5, batch_first=True), max_rows=3)
    with pytest.raises(dryfit.Error, match="`hx` must go with the rows"):
        model(torch.ones(8, 4, 6), torch.ones(1, 8, 5))


@pytest.mark.parametrize("max_rows", [3, 4])
def test_means_over_different_items_are_refused(max_rows):
    model = pretrained("bert", hf.AutoModelForPreTraining)
    batch = {**labelled("causal", 12), "next_sentence_label": torch.randint(2, (12,))}
    with pytest.raises(dryfit.Error, match="weight="):
        dryfit.backward(own_loss(model), batch, model=model, max_rows=max_rows)


@pytest.mark.parametrize("pool", [lambda states: states.mean(1), lambda states: states.amax(1)])
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_inside", [False, True])
def test_unmasked_pooling(pool, precision, is_inside):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = pretrained("bert"), nn.Linear(32, 4)
            nn.init.constant_(self.head.weight, 0.0 if is_inside else 0.1)

        def forward(self, **batch):
            return self.head(pool(self.body(**batch).last_hidden_state))

    def train(**options):
        model = Encoder().to(precision)
        if options:
            dryfit.chunk(model if is_inside else model.body, max_rows=3, **options)
        torch.manual_seed(0)
        if not is_inside:
            nn.init.normal_(model.head.weight)
        nn.init.ones_(model.head.bias)
        model(**text()).square().sum().backward()
        return model

    with pytest.raises(dryfit.Error, match="trim=False"):
        train(trim=True)
    assert gradient_error(train(trim=False), train()) < (TOLERANCE if precision is torch.float32 else 0.1)


def test_a_forward_that_differs_the_second_time():
    class Private(nn.Linear):
        generator = torch.Generator()

        def forward(self, inputs):
            return super().forward(inputs * torch.rand(inputs.shape, generator=self.generator))

    with pytest.raises(dryfit.Error, match="different result"):
        dryfit.chunk(Private(6, 4))(points()[0]).sum().backward()


def test_weights_that_change_before_backward():
    model = dryfit.chunk(mlp(), max_rows=3)
    loss = model(points()[0]).sum()
    with torch.no_grad():
        model[0].weight.mul_(1.0001)
    with pytest.raises(dryfit.Error, match="changed in place"):
        loss.backward()


def test_an_activation_that_is_overwritten_still_fails_as_in_pytorch():
    model = dryfit.chunk(mlp(nn.Sigmoid(), nn.ReLU(inplace=True)), max_rows=3)
    with pytest.raises(RuntimeError, match="inplace operation"):
        model(points()[0]).sum().backward()


def test_an_optimizer_that_steps_in_backward():
    model = mlp()
    optimizer = torch.optim.SGD([model[0].bias], 0.1)
    model[0].bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with pytest.raises(dryfit.Error, match="stepped inside backward"):
        through_backward(model, points(), max_rows=3)


def test_verify_passes_a_sound_model_and_leaves_no_trace():
    model, batch = pretrained("bert", hf.AutoModelForMaskedLM, hidden_dropout_prob=0.3), labelled("masked")
    model(**batch).loss.backward()
    before, stream = twin(model), torch.get_rng_state()
    gradients = [(parameter.grad, parameter.grad.clone()) for parameter in model.parameters()]
    assert dryfit.verify(own_loss(model), batch, model=model) < TOLERANCE
    assert torch.equal(torch.get_rng_state(), stream)
    assert repr(model) == repr(before)
    assert all(module.training for module in model.modules())
    for parameter, (gradient, values) in zip(model.parameters(), gradients, strict=True):
        assert parameter.grad is gradient
        assert torch.equal(gradient, values)


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("layer", [Centre, lambda: nn.BatchNorm1d(16)])
def test_verify_measures_coupled_rows(layer, is_chunked):
    model = dryfit.chunk(mlp(layer())) if is_chunked else mlp(layer())
    assert dryfit.verify(cross_entropy(model), points(), model=model) > 0.05
    assert all(map(torch.equal, model.buffers(), mlp(layer()).buffers()))
    assert all(parameter.grad is None for parameter in model.parameters())


def test_verify_tells_which_entry_point_suits_a_loss():
    model, batch = pretrained("bert"), {"query": text(), "answer": text(width=16, seed=1)}

    def loss(batch):
        return contrastive(*(mean_pool(model(**side)[0], side["attention_mask"]) for side in batch.values()))

    assert dryfit.verify(loss, batch, model=model) > 0.05
    assert dryfit.verify(loss, batch, model=dryfit.chunk(model)) < TOLERANCE


def test_verify_sees_a_sum_and_refuses_noise():
    model = mlp()
    assert (
        dryfit.verify(lambda b: F.cross_entropy(model(b[0]), b[1], reduction="sum"), points(), model=model)
        > 0.3
    )
    with pytest.raises(dryfit.Error, match="random numbers"):
        dryfit.verify(lambda b: model(b[0] + torch.randn_like(b[0])).mean(), points(), model=model)


def test_a_module_with_no_forward_is_not_chunked_in_vain():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder = torch.nn.Linear(2, 2)

    for module in Task(), torch.nn.ModuleDict({"encoder": torch.nn.Linear(2, 2)}):
        with pytest.raises(dryfit.Error, match=r"has no forward.*`\.encoder`"):
            dryfit.chunk(module)
