"""Parsing of the setting `pretrain.backbone`. This module does not import torch."""

from pathlib import Path

SEPARATOR = " + "
HUB_PREFIX = "hf-hub:"


def split_backbone_spec(backbone: str) -> list[str]:
    """Return the parts of a joined `backbone`."""
    return [part.strip() for part in backbone.split(SEPARATOR)]


def is_self_contained(backbone: str) -> bool:
    """Return whether `backbone` can be built from its name, without the hub or a directory."""
    parts = split_backbone_spec(backbone)
    return backbone == "compact" or all(p.startswith(("timm/", "torchvision/")) for p in parts)


def resolve_backbone_paths(backbone: str, root: Path) -> str:
    """Make each part of `backbone` that is a path absolute. A relative path starts at `root`."""

    def resolve_part(part: str) -> str:
        directory = root / Path(part).expanduser()
        is_path = part.startswith((".", "~")) or (directory / "config.json").is_file()
        return str(directory) if is_path else part

    return SEPARATOR.join(map(resolve_part, split_backbone_spec(backbone)))
