"""The training loop with a cosine head, for each optimizer and precision."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hffsl.config.schema import TrainingParams
from hffsl.errors import HffslError
from hffsl.training import trainer
from hffsl.training.objectives.classification import CosineObjective
from tests.support.models import train_network


@pytest.fixture
def class_sampling(monkeypatch):
    """Enable Partial FC class sampling for heads with 10 or more classes."""
    monkeypatch.setattr("hffsl.training.objectives.classification.MAX_DENSE_CLASSES", 9)
    monkeypatch.setattr("hffsl.training.objectives.classification.SAMPLED_CLASS_COUNT", 3)


@pytest.mark.parametrize(("optimizer", "lr"), [("muon", 0.08), ("adamw", 0.01), ("sgd", 0.05)])
def test_train_halves_loss_and_updates_scale(optimizer, lr):
    _, curve = train_network(optimizer=optimizer, lr=lr)
    assert curve[-1]["loss"] < curve[0]["loss"] / 2
    assert curve[-1]["scale"] != pytest.approx(16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_train_halves_loss_in_each_autocast_dtype(dtype, monkeypatch):
    monkeypatch.setattr(trainer, "select_autocast_dtype", lambda _: dtype)
    _, curve = train_network()
    assert curve[-1]["loss"] < curve[0]["loss"] / 2


@pytest.mark.usefixtures("class_sampling")
@pytest.mark.parametrize(("optimizer", "lr"), [("muon", 0.08), ("sgd", 0.05)])
def test_train_halves_loss_with_class_sampling(optimizer, lr):
    _, curve = train_network(optimizer=optimizer, lr=lr)
    assert curve[-1]["loss"] < curve[0]["loss"] / 2


@pytest.mark.usefixtures("class_sampling")
def test_cosine_objective_computes_gradients_only_for_sampled_classes():
    torch.manual_seed(0)
    objective = CosineObjective(torch.eye(50), 16, TrainingParams())
    labels = torch.tensor([40, 7, 40])
    loss_terms = objective(torch.eye(50)[labels], labels)
    loss_terms["loss"].backward()
    assert loss_terms["am_softmax"] < 1e-4
    sampled_classes = objective.directions.grad.coalesce().indices()[0].tolist()
    assert {7, 40} < set(sampled_classes)
    assert len(sampled_classes) == 6


def test_train_loss_equals_am_softmax_plus_weighted_gor():
    _, curve = train_network(gor=50, epochs=1)
    assert curve[0]["gor"] > 0
    assert curve[0]["loss"] == pytest.approx(curve[0]["am_softmax"] + 50 * curve[0]["gor"])


def test_train_stops_at_max_steps():
    _, curve = train_network(max_steps=7)
    assert curve[-1]["step"] == 7


def test_train_is_deterministic_for_each_seed():
    first, same_seed, other_seed = (train_network(seed, epochs=2)[0] for seed in (1, 1, 2))
    assert (first == same_seed).all()
    assert not np.allclose(first, other_seed)


def test_train_raises_for_non_finite_loss():
    with pytest.raises(HffslError, match=r"the loss is (nan|inf).*pretrain\.head_lr"):
        train_network(optimizer="sgd", lr=1e30, head_lr=1e30)


def test_train_raises_when_scale_underflows_to_zero():
    with pytest.raises(HffslError, match=r"the scale is 0\.0"):
        train_network(head_lr=1000, max_steps=3)


class SynchronizationCounter(TorchDispatchMode):
    """Counts the operations that would force a host-device synchronization on a GPU."""

    count = 0

    def __torch_dispatch__(self, function, _types, arguments=(), options=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        self.count += bool(tags.intersection(function.tags))
        return function(*arguments, **options or {})


def test_train_synchronization_count_is_independent_of_step_count():
    def count_synchronizations(step_count):
        with SynchronizationCounter() as counter:
            train_network(max_steps=step_count)
        return counter.count

    assert count_synchronizations(2) == count_synchronizations(5) > 0


def test_train_compiles_network_and_loss_as_one_graph_each(monkeypatch):
    graphs, compile_function = [], torch.compile

    def record_graph(graph, _inputs):
        graphs.append(graph)
        return graph

    def compile_with_recording(*arguments, **options):
        return compile_function(*arguments, **options, backend=record_graph)

    _, eager_curve = train_network(max_steps=4)
    monkeypatch.setattr(trainer, "should_compile", lambda *_: True)
    monkeypatch.setattr(torch, "compile", compile_with_recording)
    _, compiled_curve = train_network(max_steps=4)
    assert compiled_curve == eager_curve
    assert len(graphs) == 2
