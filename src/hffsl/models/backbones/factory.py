"""Backbones: `compact`, a timm or torchvision classifier without its last layer, or several.

timm and torchvision take seconds to import, so each is imported only when it is needed.
"""

from difflib import get_close_matches
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hffsl.errors import HffslError, wrap_errors
from hffsl.imaging.decode import Preprocessing
from hffsl.models.backbones.compact import TwoBranchNetwork, build_compact_network
from hffsl.models.backbones.specification import HUB_PREFIX, SEPARATOR, split_backbone_spec
from hffsl.models.network import LOAD_ERRORS

Options = dict[str, Any]


class Backbone(NamedTuple):
    """A module from images to flat features, and the pixel statistics that it expects."""

    module: nn.Module
    mean: tuple[float, ...]
    std: tuple[float, ...]
    name: str
    """With `options`, one for each part, it rebuilds the module without the hub or a directory."""
    options: list[Options]


class JoinedBackbone(nn.Module):
    """Concatenates the L2-normalized features of several backbones."""

    means: Tensor
    stds: Tensor

    def __init__(self, parts: list[Backbone]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(part.module for part in parts)
        for name, values in (("means", [p.mean for p in parts]), ("stds", [p.std for p in parts])):
            self.register_buffer(name, torch.tensor(values)[:, :, None, None])

    def forward(self, images: Tensor) -> Tensor:
        parts = zip(self.parts, self.means, self.stds, strict=True)
        features = [part((images - mean) / std) for part, mean, std in parts]
        return torch.cat([nn.functional.normalize(rows.float()) for rows in features], dim=1)


def build_backbone(
    name: str, options: list[Options], images: Preprocessing, width: int, *, pretrained: bool
) -> Backbone:
    """Build the backbone `name`, a value of `pretrain.backbone`, for the given preprocessing.

    `options` has the stored timm arguments of each part, or is empty. `width` is for `compact`.
    """
    if name == "compact":
        build = TwoBranchNetwork if len(images.resize_modes) > 1 else build_compact_network
        module, channels = build(images.channels, images.size, width), images.shape[2]
        # A foreground crop reaches the border, where zero padding should equal a white background.
        mean = 1.0 if "ink" in images.resize_modes else 0.5
        return Backbone(module, (mean,) * channels, (0.5,) * channels, name, [])
    names = split_backbone_spec(name)
    parts = [
        _build_part(part, part_options, images.size, pretrained=pretrained)
        for part, part_options in zip(names, options or [{}] * len(names), strict=True)
    ]
    if len(parts) == 1:
        return parts[0]
    name, options = SEPARATOR.join(part.name for part in parts), [part.options[0] for part in parts]
    return Backbone(JoinedBackbone(parts), (0, 0, 0), (1, 1, 1), name, options)


def _build_part(name: str, options: Options, size: int, *, pretrained: bool) -> Backbone:
    with wrap_errors(f"backbone {name!r} could not be loaded", *LOAD_ERRORS):
        if name.startswith(HUB_PREFIX) or Path(name).is_absolute():
            return _build_from_config(name, size, pretrained=pretrained)
        library, model = _resolve_model_name(name)
        if library == "timm":
            return _build_timm(model, options, size, pretrained=pretrained)
        return _build_torchvision(model, size, pretrained=pretrained)


def _resolve_model_name(name: str) -> tuple[str, str]:
    """Return the library and the model name. A name without a prefix is looked up in timm first."""
    import timm
    from torchvision import models

    model_names = {"timm": timm.list_models(), "torchvision": models.list_models(models)}
    prefix, _, model = name.rpartition("/")
    for library, names in model_names.items():
        # timm names a set of weights after a dot: resnet50.a1_in1k.
        if prefix in ("", library) and model.partition(".")[0] in names:
            return library, model
    similar = get_close_matches(model, ["compact", *chain(*model_names.values())], n=1)
    hint = f"; did you mean {similar[0]!r}?" if similar else ""
    raise HffslError(f"backbone {name!r} is not a directory, nor a timm or torchvision model{hint}")


def _build_from_config(source: str, size: int, *, pretrained: bool) -> Backbone:
    """Build from a timm config.json and its weights, on the hub or in a directory.

    `create_model("local-dir:...")` does not return the name and the arguments that are needed to
    rebuild the model offline.
    """
    from timm.models._hub import load_model_config_from_hf, load_model_config_from_path

    try:
        if source.startswith(HUB_PREFIX):
            published, name, options = load_model_config_from_hf(source.removeprefix(HUB_PREFIX))
        else:
            published, name, options = load_model_config_from_path(source)
    except KeyError as error:
        raise ValueError("its config.json is not that of a timm model") from error
    return _build_timm(name, options, size, pretrained=pretrained, published=published)


def _build_timm(
    name: str, options: Options, size: int, *, pretrained: bool, published: Options | None = None
) -> Backbone:
    import timm

    default = timm.models.get_pretrained_cfg(name)
    arguments = {**options, "num_classes": 0}
    if default and default.fixed_input_size:
        arguments["img_size"] = size
    # Passing checkpoint_path keeps a stored option from setting it: timm would unpickle that file.
    module = timm.create_model(name, pretrained, published, checkpoint_path=None, **arguments)
    statistics: Any = module.pretrained_cfg
    return Backbone(module, statistics["mean"], statistics["std"], f"timm/{name}", [options])


def _build_torchvision(name: str, size: int, *, pretrained: bool) -> Backbone:
    from torchvision import models

    options: dict[str, object] = {}
    if name in ("googlenet", "inception_v3"):
        # Published weights switch these on, and a saved model is rebuilt without requesting them.
        options = {"transform_input": True, "aux_logits": True, "init_weights": False}
    elif name.startswith("vit_") and not pretrained:
        options = {"image_size": size}
    module = models.get_model(name, weights="DEFAULT" if pretrained else None, **options)
    linear_paths = [path for path, layer in module.named_modules() if isinstance(layer, nn.Linear)]
    if linear_paths:
        module.set_submodule(linear_paths[-1], nn.Identity())
    else:  # SqueezeNet classifies with a convolution.
        module.classifier = nn.AdaptiveAvgPool2d(1)
    module.register_forward_hook(_select_main_output)
    transform = models.get_model_weights(name)["DEFAULT"].transforms()
    return Backbone(module, transform.mean, transform.std, f"torchvision/{name}", [{}])


def _select_main_output(_module: object, _inputs: object, output: Any) -> object:  # noqa: ANN401
    """Drop the auxiliary outputs that Inception networks add in training."""
    return output[0] if isinstance(output, tuple) else output
