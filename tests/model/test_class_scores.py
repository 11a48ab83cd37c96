"""Which outputs get top-1 figures."""

import numpy as np
import pytest
import torch
from torch import nn

import etprof
from etprof.measure.error.output_errors import Outputs
from etprof.model.class_scores import ClassScores

X = torch.linspace(-1, 1, 48).reshape(2, 3, 8)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.fc, self.classifier = nn.Linear(8, 8), nn.Linear(8, 4), nn.Linear(8, 4)

    def forward(self, x):
        hidden = self.mix(x)
        pooled = hidden.mean(1)
        return {
            "hidden": hidden,
            "pooled": pooled,
            "projected": self.fc(pooled),
            "chances": pooled.softmax(1),
            "classes": self.classifier(pooled).flatten(1),
            "token_logits": hidden * 2,
        }


def profile_of(model, **options):
    return etprof.profile(model.eval(), X, backend="portable", runs=1, **options)


def test_only_outputs_with_a_sign_of_being_scores_get_top1():
    profile = profile_of(Encoder())
    with_figure = profile.outputs.dropna(subset="top1_agreement")["output"].tolist()
    assert with_figure == ["projected", "chances", "classes", "token_logits"]
    known = [output.name for output in profile.measurement.outputs if output.class_scores]
    assert known == ["chances", "classes", "token_logits"]


def test_hidden_states_get_no_top1_until_the_user_says_that_they_are_scores():
    profile = profile_of(nn.Linear(8, 4))
    assert "top1_agreement" not in profile.outputs and "top-1" not in str(profile).lower()
    said = profile_of(nn.Linear(8, 4), class_scores=True)
    assert "Top-1 agreement is 100.0%" in " ".join(str(said).split())


def with_top1(said=None, label=None, **shapes):
    outputs = Outputs({}, class_scores=ClassScores(said))
    values = {name: np.ones(shape) for name, shape in shapes.items()}
    outputs.add(list(values.items()), list(values.values()), label)
    return [each.name for each in outputs.result() if "top1_agreement" in each.metrics]


def test_labels_mark_an_output_as_scores_only_if_they_fit_it():
    assert with_top1(a=(2, 4)) == []
    assert with_top1(label=np.array([0, 3]), a=(2, 4)) == ["a"]
    assert with_top1(label=np.array([0, 9]), a=(2, 4)) == []
    assert with_top1(label=np.array([0.5, 1.5]), a=(2, 4)) == []
    assert with_top1(label=np.array([0, 3]), logits=(2, 4), embedding=(2, 64)) == ["logits"]


def test_what_the_user_says_outranks_the_names():
    assert with_top1(("a",), a=(4,), logits=(2, 4)) == ["a"]
    assert with_top1(False, logits=(2, 4)) == []


def test_a_wrong_choice_is_refused_with_the_outputs_that_would_do():
    with pytest.raises(etprof.EtprofError, match=r"can be scores are \['a'\]"):
        with_top1(("image",), a=(2, 4), image=(1, 3, 4, 4))
    with pytest.raises(etprof.EtprofError, match="class_scores is 0"):
        profile_of(nn.Linear(8, 4), class_scores=0)
