"""Operators that PyTorch's counter takes to be free, against counts made by hand."""

import pytest
import torch
from support.oracle import random_keep
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torchvision.ops import DeformConv2d

from amc.cost.model import FlopsCost
from amc.graph import trace
from amc.graph.flops import Remainder, count_flops

STEPS, WIDTH = 7, 6


def call(model, batch):
    return model(batch)


class After(nn.Module):
    """Two linear layers, then `function(inner, x)` on sequences of shape (STEPS, WIDTH)."""

    def __init__(self, inner, function):
        super().__init__()
        self.front = nn.Sequential(nn.Linear(3, 11), nn.Linear(11, WIDTH))
        self.inner, self.function = inner, function

    def forward(self, x):
        return self.function(self.inner, self.front(x))


@torch.library.custom_op("amc_tests::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return x @ weight + bias


project.register_fake(lambda x, weight, bias: x.new_empty(*x.shape[:-1], len(bias)))


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


def rnn(kind, **options):
    return kind(WIDTH, 5, batch_first=True, **options), lambda m, x: m(x)[0]


def packed(m, x):
    return pad_packed_sequence(m(pack_padded_sequence(x, [4] * len(x), True))[0], True)[0]


def deform(m, x):
    return m(x.mT.unsqueeze(-1), x.new_zeros(len(x), 18, STEPS, 1))


CASES = {
    "lstm": (*rnn(nn.LSTM), STEPS * 4 * 5 * (6 + 5)),
    "lstm_without_bias": (*rnn(nn.LSTM, bias=False), STEPS * 4 * 5 * (6 + 5)),
    "stacked_bidirectional": (
        *rnn(nn.LSTM, num_layers=2, bidirectional=True),
        STEPS * 2 * 4 * 5 * ((6 + 5) + (10 + 5)),
    ),
    "projected": (*rnn(nn.LSTM, proj_size=3), STEPS * (4 * 5 * (6 + 3) + 5 * 3)),
    "gru": (*rnn(nn.GRU, bidirectional=True), STEPS * 2 * 3 * 5 * (6 + 5)),
    "rnn": (*rnn(nn.RNN), STEPS * 5 * (6 + 5)),
    "lstm_cell": (nn.LSTMCell(6, 5), lambda m, x: m(x[:, 0])[0], 4 * 5 * (6 + 5)),
    "gru_cell": (nn.GRUCell(6, 5), lambda m, x: m(x[:, 0]), 3 * 5 * (6 + 5)),
    "deformable": (DeformConv2d(6, 4, 3, padding=1, groups=2), deform, STEPS * 4 * 3 * 9),
    "bilinear": (nn.Bilinear(6, 2, 5), lambda m, x: m(x, x[..., :2]), STEPS * 5 * 6 * 2),
    "mv": (weight(6), lambda w, x: x @ w, STEPS * 6),
    "vector_weight": (weight(6), lambda w, x: F.linear(x, w), STEPS * 6),
    "dot": (weight(6), lambda w, x: torch.stack([w.dot(row[0]) for row in x]), 6),
    "addmv": (weight(6), lambda w, x: torch.addmv(w[0], x[:, 0], w), 6),
    "in_place": (weight(6, 6), lambda w, x: x[:, 0].clone().addmm_(x[:, 1], w), 36),
    "einsum": (weight(6, 5, 3), lambda w, x: torch.einsum("ntc,cde->ntde", x, w), STEPS * 90),
    "tensordot": (weight(STEPS, 6, 5), lambda w, x: torch.tensordot(x, w), STEPS * 30),
    "distances": (weight(5, 6), lambda w, x: torch.cdist(x, w, p=1), STEPS * 30),
    "no_formula": (weight(5, 6), lambda w, x: project(x, 2 * w.T, w[:, 0]), STEPS * 30),
    "scale": (weight(STEPS, 6), lambda w, x: x * w + w, 0),
    "norm": (nn.LayerNorm([STEPS, 6]), call, 0),
    "prelu": (nn.PReLU(STEPS), call, 0),
    "lookup": (nn.Embedding(6, 5), lambda m, x: m(x.argmax(-1)), 0),
    "token": (weight(1, 2, 6), lambda w, x: torch.cat([w.expand(len(x), -1, -1), x], 1), 0),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", CASES)
def test_the_counter_and_the_graph_agree_with_a_count_by_hand(name):
    inner, function, expected = CASES[name]
    model, x = After(inner, function), torch.ones(3, STEPS, 3)
    assert count_flops(model, call, x) == STEPS * 11 * (3 + WIDTH) + expected
    graph = trace(model, call, x[:2])
    widths, keep = random_keep(graph, 0)
    assert FlopsCost(graph)(widths) == count_flops(graph.slice(model, keep), call, x)


def test_a_packed_sequence_counts_only_its_own_steps():
    model = After(nn.LSTM(WIDTH, 5), packed)
    expected = STEPS * 11 * (3 + WIDTH) + 4 * 4 * 5 * (6 + 5)
    assert count_flops(model, call, torch.ones(3, STEPS, 3)) == expected


def test_cudnns_rnn():
    lstm = nn.LSTM(6, 5, proj_size=3, device="meta")
    x, h, c = (torch.empty(shape, device="meta") for shape in [(7, 2, 6), (1, 2, 3), (1, 2, 5)])
    options = 2, 5, 3, 1, False, 0.0, False, False, [], None
    with torch.no_grad(), Remainder(lstm, ()) as remainder:
        torch.ops.aten._cudnn_rnn(x, lstm._flat_weights, 5, x.new_empty(1), h, c, *options)
    assert remainder.total == 7 * 2 * (4 * 5 * (6 + 3) + 5 * 3)
