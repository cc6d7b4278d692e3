import pytest
import torch

from hffsl import HffslError
from hffsl.config.schema import TrainingParams
from hffsl.models.torch_network import TorchNetwork
from hffsl.training.objectives.classification import CosineObjective
from tests.support.models import CLASS_IMAGES, make_classifier


@pytest.mark.parametrize(
    ("backbone", "size"),
    [
        ("compact", 17),
        ("compact", 100),
        ("resnet50", 32),
        ("timm/vit_tiny_patch16_224", 32),
        ("torchvision/resnet50", 32),
        ("torchvision/googlenet", 32),
        ("squeezenet1_1", 32),
    ],
)
def test_gradient_step_on_backbone_lowers_loss(backbone, size):
    network = make_classifier(backbone, size).network.train()
    images, labels = 255 * torch.rand(4, 1, size, size), torch.arange(4)
    objective = CosineObjective(torch.eye(4, 16), 16, TrainingParams())

    def compute_loss():
        torch.manual_seed(0)  # The same dropout mask in each call.
        features = network(images)
        assert features.shape == (4, 16)
        return objective(features, labels)["loss"]

    initial_loss = compute_loss()
    initial_loss.backward()
    # The outputs of GoogLeNet's auxiliary classifiers, `aux1` and `aux2`, are discarded.
    parameters = [
        parameter
        for name, parameter in network.backbone.named_parameters()
        if not name.startswith("aux")
    ]
    assert all(parameter.grad is not None for parameter in parameters)
    first_kernel = next(parameter for parameter in parameters if parameter.ndim == 4)
    assert first_kernel.grad.norm() > 0

    # Only the backbone is updated. To first order, this `lr` lowers the loss by 0.05.
    gradient_norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters])
    torch.optim.SGD(parameters, lr=0.05 / gradient_norm.item() ** 2).step()
    assert compute_loss() < initial_loss - 0.01


def test_network_error_suggests_closest_backbone_name():
    with pytest.raises(HffslError, match="did you mean 'resnet50'"):
        make_classifier("resnet50x")


def test_network_rejects_image_size_too_small_for_backbone():
    with pytest.raises(HffslError, match=r"cannot take image\.size 16"):
        make_classifier("torchvision/alexnet", size=16)


def test_freeze_keeps_batch_norm_statistics_of_frozen_layers():
    network = make_classifier().network
    network.freeze(0.5)
    network.train()(255 * torch.rand(4, 1, 32, 32))
    assert not network.backbone[1].running_mean.any()
    assert network.projection[1].running_mean.any()


@pytest.mark.parametrize(("device_type", "expected"), [("cuda", {False}), ("cpu", {True})])
def test_embed_disables_tf32_in_every_convolution_only_on_cuda(device_type, expected, monkeypatch):
    model, setting, tf32_flags = make_classifier(), torch.backends.cudnn.conv, []
    expected_embeddings = model.embed(CLASS_IMAGES)
    layers = [layer for layer in model.network.modules() if isinstance(layer, torch.nn.Conv2d)]
    for layer in layers:
        layer.register_forward_hook(lambda *_: tf32_flags.append(setting.fp32_precision == "tf32"))
    monkeypatch.setattr(TorchNetwork, "device", torch.device(device_type))
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, _: tensor)
    assert model.embed(CLASS_IMAGES) == pytest.approx(expected_embeddings, abs=1e-6)
    assert (len(tf32_flags), set(tf32_flags)) == (len(layers), expected)
