"""The classifier that users hold. This module does not import torch."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors.numpy import load_file

from hffsl.data.inputs import Images, normalize_class_name
from hffsl.errors import HffslError, wrap_errors
from hffsl.inference.backends.network import NetworkBackend
from hffsl.inference.predictor import Predictor
from hffsl.models.calibration import Calibration
from hffsl.models.heads.base import Head
from hffsl.models.heads.factory import load_head
from hffsl.models.network import LOAD_ERRORS, Network
from hffsl.models.network_files import (
    describe_network,
    load_network,
    serialize_network,
    serialize_tensors,
)
from hffsl.models.reference import Summary
from hffsl.models.serialization import CLASSES, FORMAT_VERSION, read_manifest, write_model
from hffsl.models.support_index import MANIFEST_KEY, SupportIndex
from hffsl.models.transaction import MANIFEST, read_consistently
from hffsl.models.transform import EmbeddingTransform, Whitening


@dataclass(eq=False)
class Classifier(Predictor):
    """Computes calibration(head(transform(network(image)))), with a score for each of `classes`."""

    network: Network = field(repr=False)
    transform: EmbeddingTransform = field(repr=False)
    head: Head = field(repr=False)
    calibration: Calibration
    classes: list[str] = field(repr=False)
    support_index: SupportIndex | None = field(default=None, repr=False)
    reference: Summary | None = field(default=None, repr=False)

    @property
    def backend(self) -> NetworkBackend:
        return NetworkBackend(self.network, self.transform, self.head, self.calibration)

    @property
    def threshold(self) -> float:
        """The minimum `familiarity` of a prediction with `known` set."""
        return self.calibration.threshold

    @threshold.setter
    def threshold(self, threshold: float) -> None:
        self.calibration = self.calibration._replace(threshold=float(threshold))

    def add_images(self, images: Mapping[str, Images]) -> None:
        """Imprint images into existing or new classes, in place and without training.

        Args:
            images: A mapping from each class name to its images. New classes are appended to
                `classes`. If an image is unreadable, the model is unchanged.
        """
        names, labels, files, embeddings = _get_class_names(images), [], [], []
        indices = {name: i for i, name in enumerate(dict.fromkeys([*self.classes, *names]))}
        for name, class_images in zip(names, images.values(), strict=True):
            try:
                rows = list(self._compute_rows(self.backend.embed_support, class_images))
            except HffslError as error:
                raise HffslError(f"class {name!r}: {error}") from error
            if not rows:
                raise HffslError(f"class {name!r} has no images")
            labels.append(np.full(len(rows), indices[name]))
            files += [file or f"{name}/image {number}" for number, (file, _) in enumerate(rows)]
            embeddings.append(np.stack([copies for _, copies in rows]))
        batches = zip((copies.mean(axis=1) for copies in embeddings), labels, strict=True)
        self._set_classes([*indices], self.head.add_embeddings(batches, len(indices)))
        if self.support_index and files:
            originals = (copies[:, 0] for copies in embeddings)
            added = SupportIndex.create(originals, np.concatenate(labels), files)
            self.support_index = self.support_index.extend(added)

    def add_classes(self, classes: Mapping[str, Images]) -> None:
        """Like `add_images`, but raise if one of `classes` already exists."""
        existing = set(self.classes)
        for name in _get_class_names(classes):
            if name in existing:
                raise HffslError(f"class {name!r} already exists; add_images extends a class")
            existing.add(name)
        self.add_images(classes)

    def remove_classes(self, names: Iterable[str] | str) -> None:
        """Remove the classes `names` in place. The others keep their order and their weights."""
        removed = {*map(normalize_class_name, [names] if isinstance(names, str) else names)}
        if missing := removed.difference(self.classes):
            raise HffslError(f"this model has no class {min(missing)!r}")
        indices = [index for index, name in enumerate(self.classes) if name not in removed]
        self._set_classes([self.classes[i] for i in indices], self.head.select_classes(indices))
        self.support_index = self.support_index and self.support_index.select_classes(indices)

    def format_manifest(self) -> str:
        """Return the content of model.json."""
        graph, copy_count = self.network.graph, self.transform.augmented_copies
        # A model that uses none of these also opens in earlier releases.
        format_2_features = (
            copy_count,
            graph and graph.is_quantized,
            self.network.architecture.pooling == "center",
            self.calibration.compactness_weight,
        )
        manifest = {
            "format_version": FORMAT_VERSION if any(format_2_features) else 1,
            **describe_network(self.network),
            "method": self.head.method,
            "views": self.transform.views,
            "augmented_copies": copy_count,
            **self.calibration._asdict(),
            "classes": self.classes,
            **self.head.get_state()[1],
        }
        if self.support_index:
            manifest[MANIFEST_KEY] = len(self.support_index.labels)
        if self.reference:
            manifest["reference"] = self.reference._asdict()
        return json.dumps(manifest, indent=1, ensure_ascii=False) + "\n"

    def save(self, directory: str | os.PathLike[str], *, network_from: Path | None = None) -> None:
        """Atomically write the model to `directory`.

        `network_from` is a saved model with the same network, whose file is then hard-linked.
        """
        whitening = self.transform.whitening._asdict() if self.transform.whitening else {}
        files = serialize_network(self.network, network_from)
        files[CLASSES] = serialize_tensors(self.head.get_state()[0] | whitening)
        if self.support_index:
            files |= self.support_index.serialize()
        files[MANIFEST] = self.format_manifest().encode()
        write_model(Path(directory).expanduser(), files)

    @classmethod
    def load(cls, directory: Path, device: str = "auto", network: Network | None = None) -> Self:
        """Load the model in `directory`, with its network on `device`. Nothing is unpickled.

        `network` is used instead of the stored one, to which it must be identical.
        """
        with wrap_errors(f"the model in {directory} is corrupt", *LOAD_ERRORS):
            return read_consistently(directory, partial(cls._read_files, str(device), network))

    @classmethod
    def _read_files(cls, device: str, network: Network | None, directory: Path) -> Self:
        manifest, tensors = read_manifest(directory), load_file(directory / CLASSES)
        network = network or load_network(directory, manifest, device)
        head = load_head(tensors, manifest, network.dim)
        whitening = Whitening(tensors["center"], tensors["matrix"]) if "matrix" in tensors else None
        is_unit, copy_count = head.expects_unit_embeddings, manifest.get("augmented_copies", 0)
        transform = EmbeddingTransform(manifest["views"], is_unit, whitening, copy_count)
        fields: dict[str, Any] = {"compactness_weight": 0.0} | manifest
        calibration = Calibration(*(fields[key] for key in Calibration._fields))
        support_index = SupportIndex.load(directory, manifest)
        model = cls(network, transform, head, calibration, manifest["classes"], support_index)
        model.reference = Summary.from_manifest(manifest)
        shape = (head.class_count, head.weights.shape[-1])
        if shape != (expected := (len(model.classes), model.backend.embedding_dim)):
            raise ValueError(f"class weights have shape {shape}; expected {expected}")
        return model

    def _set_classes(self, classes: list[str], head: Head) -> None:
        self.classes, self.head = classes, head
        self.calibration = self.calibration.adapt_to_class_count(len(classes))


def _get_class_names(images: Mapping[str, Images]) -> list[str]:
    if not isinstance(images, Mapping):
        raise HffslError('expected a mapping of classes, such as {"name": images}')
    return [*map(normalize_class_name, images)]
