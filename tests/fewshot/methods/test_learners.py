"""The episodic methods' heads, each against its description written out plainly."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import along_a_direction, scramble_norms, small_encoder
from torch import nn

from fsray import Learner
from fsray.fewshot.methods.episodic import gnn
from fsray.fewshot.methods.episodic.gnn import Gnn
from fsray.fewshot.methods.episodic.maml import Maml
from fsray.fewshot.methods.episodic.matchingnet import MatchingNet
from fsray.fewshot.methods.episodic.protonet import Prototypes
from fsray.fewshot.methods.episodic.relationnet import RelationNet
from fsray.fewshot.methods.flops import Flops
from fsray.fewshot.methods.loops.on_episodes import loss_and_logits
from fsray.fewshot.methods.loops.trainer import percent_correct
from fsray.fewshot.models.norms import batch_norms
from fsray.fewshot.models.weights import learned_parameters


def episode(*shape, ways=3, shots=2, queries=2):
    generator = torch.Generator().manual_seed(0)
    return (
        torch.rand(ways, shots, *shape, generator=generator).double(),
        torch.rand(ways * queries, *shape, generator=generator).double(),
    )


def head_of(design, *shape):
    return scramble_norms(design.initial_head(torch.Size(shape), 0)).double()


def normalise(layer, batch, reference):
    """By the statistics of `reference`, with channels second."""
    rows = reference.transpose(0, 1).flatten(1)
    mean, variance = rows.mean(1).detach(), rows.var(1, correction=0).detach()
    return F.batch_norm(batch, mean, variance, layer.weight, layer.bias)


def through(layers, batch, reference):
    """Both pass through the layers, and the norms go by `reference`."""
    for layer in layers:
        if isinstance(layer, nn.BatchNorm2d):
            batch, reference = (normalise(layer, each, reference) for each in (batch, reference))
        else:
            batch, reference = layer(batch), layer(reference)
    return batch, reference


@pytest.mark.parametrize(
    ("design", "shape", "parameters"),
    [
        (MatchingNet(lstm="shared"), [512], 5_251_072),
        (MatchingNet(), [512], 5_251_072 + 2 * 4 * 512 * (512 + 1)),
        (RelationNet(transductive=False), [512, 7, 7], 7_085_073),
        (Gnn(ways=5, transductive=False), [512], 401_914),
    ],
)
def test_heads_have_the_published_size(design, shape, parameters):
    """The bidirectional MatchingNet has one more LSTM: its directions share no weights."""
    head = design.head(torch.Size(shape))
    assert sum(each.numel() for each in head.parameters()) == parameters


def test_protonets_loss_worked_out_on_paper():
    support = torch.tensor([[[0.0, 0], [2, 0]], [[0, 1], [0, 3]]])  # means (1, 0) and (0, 2)
    loss, logits = loss_and_logits(
        Learner(), Prototypes(), support, torch.tensor([[1.0, 1], [2, 1]])
    )
    first, second = math.log(1 + math.exp(1 - 2)), math.log(1 + math.exp(5 - 2))
    assert loss.item() == pytest.approx((first + second) / 2)
    assert percent_correct(logits, torch.arange(2)) == 50


def both_ways(head, features):
    lstm = nn.LSTM(5, 5, bidirectional=True).double()
    lstm.load_state_dict(
        {f"{name}_l0": each for name, each in head.forwards.state_dict().items()}
        | {f"{name}_l0_reverse": each for name, each in head.backwards.state_dict().items()}
    )
    return sum(lstm(features)[0].chunk(2, dim=1))


def one_cell_twice(head, features):
    total = torch.zeros_like(features)
    for order in [0, 1, 2, 3, 4, 5], [0, 5, 4, 3, 2, 1]:
        state = None
        for place, image in enumerate(order):
            state = head.forwards(features[image], state)
            total[place] += state[0]
    return total


@pytest.mark.parametrize(
    ("lstm", "context"), [("bidirectional", both_ways), ("shared", one_cell_twice)]
)
def test_matchingnet_matches_torchs_own_lstms(lstm, context):
    head, (support, query) = head_of(MatchingNet(lstm=lstm), 5), episode(5)
    features = support.flatten(0, 1)
    memory = features + context(head, features)
    hidden, cell = query, torch.zeros_like(query)
    for _ in range(6):
        read = (hidden @ memory.T).softmax(1) @ memory
        hidden, cell = head.reader(torch.cat([query, read], 1), (hidden, cell))
        hidden = hidden + query
    lengths = [each.norm(dim=1) + 1e-5 for each in (hidden, memory)]
    attention = (100 * (hidden @ memory.T / torch.outer(*lengths)).relu()).softmax(1)
    by_class = attention @ F.one_hot(torch.arange(6) // 2).double() + 1e-6
    torch.testing.assert_close(head(support, query), by_class.log())
    loss = -by_class[range(6), torch.arange(6) // 2].log().mean()
    assert loss_and_logits(Learner(), head, support, query)[0].item() == pytest.approx(
        loss.item(), abs=1e-5
    )


@pytest.mark.parametrize("transductive", [False, True])
@pytest.mark.parametrize(("side", "pools"), [(1, 0), (2, 1), (7, 2), (10, 2)])
def test_relationnet_matches_a_convolution_of_each_pair(side, pools, transductive):
    head = head_of(RelationNet(transductive=transductive), 4, side, side)
    support, query = episode(4, side, side)

    def pairs(maps):
        return torch.stack([torch.cat([mean, each]) for each in maps for mean in support.mean(1)])

    reference = query if transductive else support.flatten(0, 1)
    expected, _ = through([head.pairing, *head.scoring], pairs(query), pairs(reference))
    torch.testing.assert_close(head(support, query), expected.view(6, 3))
    assert sum(isinstance(layer, nn.MaxPool2d) for layer in head.scoring) == pools


def plain_graph_layer(layer, nodes, reference, distinct):
    """Every pair of every graph. With `distinct`, the edge norms see no node's gap to itself."""

    def gaps(graphs):
        return (graphs[:, :, None] - graphs[:, None]).abs()

    def joined(graphs, scores):
        count = graphs.shape[1]
        scores = scores.view(-1, count, count) - 1e8 * torch.eye(count)
        return torch.cat([graphs, scores.softmax(2) @ graphs], 2).flatten(0, 1)

    counted = ~torch.eye(reference.shape[1], dtype=torch.bool) | (not distinct)
    seen = gaps(reference)[:, counted].flatten(0, 1)
    inputs = [
        joined(graphs, through(layer.edges, gaps(graphs).flatten(0, 2), seen)[0])
        for graphs in (nodes, reference)
    ]
    outputs = through(layer.update, *inputs)
    return [
        each.view(*graphs.shape[:2], -1)
        for each, graphs in zip(outputs, (nodes, reference), strict=True)
    ]


@pytest.mark.parametrize("transductive", [False, True])
def test_the_gnn_matches_whole_graphs(transductive, monkeypatch):
    monkeypatch.setattr(gnn, "_PAIRS_PER_PASS", 80)  # so that there are chunks
    head = head_of(Gnn(ways=3, width=4, transductive=transductive), 5)
    support, query = episode(5)
    features = torch.cat([support.flatten(0, 1), query])
    embedded, _ = through(head.embed, features, features if transductive else features[:6])
    labels = torch.cat([F.one_hot(torch.arange(6) // 2), torch.zeros(6, 3)])
    everyone = torch.cat([embedded, labels], 1)
    members = [[6, 8, 10], [7, 9, 11]] if transductive else [[i] for i in range(6, 12)]
    nodes = torch.stack([everyone[[*range(6), *queries]] for queries in members])
    reference = nodes if transductive else everyone[None, :6]
    for layer in head.hidden:
        new = plain_graph_layer(layer, nodes, reference, not transductive)
        nodes, reference = torch.cat([nodes, new[0]], 2), torch.cat([reference, new[1]], 2)
    logits = plain_graph_layer(head.last, nodes, reference, not transductive)[0][:, 6:]
    expected = logits.flatten(0, 1)[torch.tensor(members).flatten().argsort()]
    torch.testing.assert_close(head(support, query), expected)


def test_the_gnn_trains_in_chunks_with_the_same_gradient_and_keeps_none_of_them(monkeypatch):
    def gradients_and_kept():
        head, kept = head_of(Gnn(ways=3, width=4, transductive=False), 5), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            loss, _ = loss_and_logits(Learner(), head, *episode(5, queries=6))
        return torch.autograd.grad(loss, list(head.parameters())), sum(map(torch.numel, kept))

    whole, kept_whole = gradients_and_kept()
    monkeypatch.setattr(gnn, "_PAIRS_PER_PASS", 80)
    chunked, kept_chunked = gradients_and_kept()
    torch.testing.assert_close(chunked, whole)
    assert kept_chunked < kept_whole / 5


def maml(norm="bn", transductive=False, **settings):
    design = Maml(
        ways=3, norm=norm, transductive=transductive, **{"steps": 2, "lr": 0.05} | settings
    )
    return design.model(scramble_norms(small_encoder()), 16, 0).double()


def fine_tuned(learner, support, norm):
    """An ordinary network after ordinary SGD. Its running statistics are the support set's."""
    network = nn.Sequential(small_encoder(), copy.deepcopy(learner.head)).double().train()
    network[0].load_state_dict(learner.encoder.state_dict())
    for layer in batch_norms(network).values():
        layer.requires_grad_(norm == "bn")
    optimiser = torch.optim.SGD(network.parameters(), lr=0.05)
    for _ in range(2):
        optimiser.zero_grad()
        F.cross_entropy(network(support.flatten(0, 1)), torch.arange(6) // 2).backward()
        optimiser.step()
    optimiser.zero_grad()
    return network


@pytest.mark.parametrize("norm", ["bn", "fn"])
@pytest.mark.parametrize("transductive", [False, True])
def test_maml_matches_plain_fine_tuning_and_keeps_nothing(norm, transductive):
    learner, (support, query) = maml(norm, transductive), episode(3, 16, 16)
    before, network = copy.deepcopy(learner.state_dict()), fine_tuned(learner, support, norm)
    if transductive:
        expected = network(query)
    else:
        for layer in batch_norms(network).values():
            layer.register_forward_hook(lambda norm, x, _: normalise(norm, x[0], x[0][:6]))
        expected = network(torch.cat([support.flatten(0, 1), query]))[6:]
    with torch.no_grad():
        torch.testing.assert_close(learner.eval()(support, query), expected)
    torch.testing.assert_close(learner.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("transductive", [False, True])
def test_mamls_gradient_matches_finite_differences(transductive):
    learner, (support, query) = maml(transductive=transductive), episode(3, 16, 16)
    weights = list(learned_parameters(learner).values())
    loss_and_logits(Learner(), learner, support, query)[0].backward()
    with torch.no_grad():
        exact, estimate = along_a_direction(
            weights, lambda: loss_and_logits(Learner(), learner, support, query)[0]
        )
    assert exact == pytest.approx(estimate, rel=1e-5)


def test_first_order_maml_has_the_gradient_at_the_adapted_weights():
    learner, (support, query) = maml(transductive=True, first_order=True), episode(3, 16, 16)
    network = fine_tuned(learner, support, "bn")
    F.cross_entropy(network(query), torch.arange(6) // 2).backward()
    loss_and_logits(Learner(), learner, support, query)[0].backward()
    torch.testing.assert_close(
        *([each.grad for each in m.parameters()] for m in (learner, network))
    )


def test_matchingnets_flops_are_those_of_its_products():
    d, count, queries = 8, 6, 6
    head = MatchingNet().initial_head([d], 0).double()
    with Flops() as counted, torch.no_grad():
        head(*episode(d))
    sweeps, fixed = 2 * count * 8 * d * d, (queries + count) * 4 * d * d
    reading = count * queries * (4 * d * d + 5 * d * count)
    assert counted.total == 2 * (sweeps + fixed + reading + queries * count * d)
