"""The losses for grades and negatives, against float64 formulas and Sentence Transformers."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.trainer.reference import graded_loss
from trainer.losses import tiles
from trainer.losses.contrastive import CONTRASTIVE_LOSSES
from trainer.losses.matryoshka import Matryoshka
from trainer.losses.relevance import JudgedPairs, RelevanceLoss
from trainer.runtime.ranks import Ranks


def our_loss(kind, documents, queries, scale, bias, document_ids, query_ids, grades, captions=1, widths=None):
    keys = sorted(grades)
    table = torch.tensor([100 * d + q for d, q in keys]), torch.tensor([float(grades[key]) for key in keys])
    loss = RelevanceLoss(CONTRASTIVE_LOSSES[kind](), JudgedPairs(*table, 100), captions)
    outputs = {"media": documents[:, 0], "further_media": documents[:, 1:], "logit_scale": scale, "logit_bias": bias}
    outputs |= {"text": queries[:, 0], "further_text": queries[:, 1:]}
    ids = {"document_ids": document_ids[..., None].repeat(1, 1, 2), "query_ids": query_ids[..., None]}
    return (Matryoshka(loss, widths) if widths else loss)(outputs, [SimpleNamespace(arrays=ids)], Ranks())[0]


def assert_same_gradients(ours, theirs, leaves):
    for found, wanted in zip(
        *(
            [loss, *torch.autograd.grad(loss, leaves, materialize_grads=True, retain_graph=True)]
            for loss in (ours, theirs)
        ),
        strict=True,
    ):
        torch.testing.assert_close(found.double(), wanted.double(), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
@given(st.integers(0, 10**6), st.integers(1, 5), st.integers(0, 2), st.integers(0, 2), st.integers(1, 3))
def test_losses_and_gradients_equal_the_formula(kind, seed, count, negative_media, negative_texts, captions):
    torch.manual_seed(seed)
    shapes = (count, 1 + negative_media), (count, captions + negative_texts)
    leaves = [*(F.normalize(torch.randn(*shape, 4), dim=-1) for shape in shapes), torch.tensor(9.0), torch.tensor(-2.0)]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    documents, queries = (torch.randint(-1, 5, shape) for shape in shapes)
    documents[:, 0], queries[:, 0] = documents[:, 0].abs(), queries[:, 0].abs()
    pairs = [pair for pair in itertools.product(range(5), repeat=2) if torch.rand(()) < 0.2]
    pairs += [(d[0], q) for d, of in zip(documents.tolist(), queries.tolist(), strict=True) for q in of[:captions]]
    grades = {pair: 0.5 + sum(pair) % 3 for pair in pairs if pair[1] >= 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiles.TILE_ELEMENTS, "cpu", 12)
        ours = our_loss(kind, *leaves, documents, queries, grades, captions)
    named = [[[None if of < 0 else of for of in row] for row in ids.tolist()] for ids in (documents, queries)]
    assert_same_gradients(
        ours, graded_loss(kind, *(leaf.double() for leaf in leaves), *named, grades, captions), leaves
    )


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_relevant_pair_that_meets_through_other_rows_is_never_pushed_apart(kind):
    """With these vectors, each pair's cosine moves with one coordinate of the document."""
    documents, queries = torch.full((3, 1, 3), 0.5, requires_grad=True), torch.eye(3)[:, None]
    ids, grades = torch.arange(3)[:, None], {(0, 0): 3, (1, 1): 1, (2, 2): 1, (0, 1): 0.1}
    our_loss(kind, documents, queries, torch.tensor(9.0), torch.tensor(0.0), ids, ids, grades).backward()
    assert documents.grad[0, 0, 1] <= 0 < documents.grad[0, 0, 2]


@pytest.mark.parametrize("widths", [None, [2, 4, 8]])
@pytest.mark.parametrize("negatives_are", ["images", "captions"])
def test_it_is_sentence_transformers_ranking_loss(negatives_are, widths):
    losses = pytest.importorskip("sentence_transformers.sentence_transformer.losses")
    torch.manual_seed(0)
    anchors, others = (torch.randn(5, count, 8, requires_grad=True) for count in (1, 3))
    units, ids = (
        [F.normalize(of, dim=-1) for of in (others, anchors)],
        [torch.arange(15).view(3, 5).T, torch.arange(5)[:, None]],
    )
    order = slice(None, None, 1 if negatives_are == "images" else -1)
    terms, grades = (torch.tensor(20.0), torch.tensor(0.0)), {(at, at): 1 for at in range(5)}
    ours = our_loss("clip", *units[order], *terms, *ids[order], grades, widths=widths)

    class Given(torch.nn.Module):
        def forward(self, features):
            return {"sentence_embedding": features["vectors"]}

        def _get_untruncated_embedding_dimension(self):
            return 8

    model, both = Given(), ("query_to_doc", "doc_to_query")
    loss = losses.MultipleNegativesRankingLoss(model, directions=both, partition_mode="per_direction")
    loss = losses.MatryoshkaLoss(model, loss, widths, [1 / 3] * 3) if widths else loss
    theirs = loss([{"vectors": column} for column in (anchors[:, 0], *others.unbind(1))], None)
    assert_same_gradients(ours, theirs, [anchors, others])
