"""A part of benchmark_campaign.py: damage fails under every transform and record, and sound files pass."""

import numpy as np
import pytest

from benchmark_campaign import MODELS, Campaign, Case, cases
from conftest import TOLERANCE, Logits
from transforms import TRANSFORMS

# Its stride has no factor in common with the numbers of makers, harms or transforms.
QUICK = cases(seed=1)[::11]


@pytest.fixture(scope="module")
def campaign(small_tokenizer, tmp_path_factory):
    return Campaign(tmp_path_factory.mktemp("campaign"), small_tokenizer)


@pytest.mark.parametrize("model", [name for name in MODELS if name != "export"])
def test_no_transform_changes_the_logits_of_transformers(campaign, tmp_path, model):
    logits = Logits(tmp_path, np.arange(24) * 37, window=24)
    expected = logits.transformers(campaign.sources[model])
    for transform in TRANSFORMS:
        changed = campaign.checkpoint(Case(model, transform, "BF16", None, seed=0), "float32")
        assert np.abs(logits.transformers(changed) - expected).max() < TOLERANCE, transform


@pytest.mark.parametrize("model", MODELS)
def test_every_verdict_is_right(campaign, model):
    judged = {case: found for case in QUICK if case.model == model and (found := campaign.judge(case))}
    assert {bool(case.harm) for case in judged} == {True, False}
    assert not {case: report["failures"] for case, (is_right, report) in judged.items() if not is_right}
