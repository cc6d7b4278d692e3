"""Inference with an exported model.onnx. This module does not import torch."""

from pathlib import Path

import numpy as np

from hffsl.errors import HffslError, wrap_errors
from hffsl.imaging.decode import Pixels, Preprocessing
from hffsl.inference.backends.base import Ranking
from hffsl.inference.predictor import Predictor
from hffsl.models.arrays import FloatArray, find_top_k
from hffsl.models.network import LOAD_ERRORS
from hffsl.models.onnx_network import INPUT_NAME, create_session
from hffsl.models.reference import Summary
from hffsl.models.serialization import parse_manifest
from hffsl.models.support_index import SupportIndex
from hffsl.models.transaction import GRAPH, MANIFEST, is_model_directory, read_consistently
from hffsl.utils.concurrency import create_thread_pool, get_batch_size

OUTPUT_NAMES = ("probabilities", "known", "familiarity", "embedding")


class OnnxBackend:
    """An `InferenceBackend` on the graph in `file`."""

    create_worker_pool = staticmethod(create_thread_pool)

    def __init__(self, file: Path) -> None:
        if not file.is_file():
            raise HffslError(f"{file} does not exist: `hffsl export DIR --onnx` writes it")
        try:
            self._session = create_session(file)
            manifest_text = self._session.get_modelmeta().custom_metadata_map[MANIFEST]
        except Exception as error:  # ONNX Runtime's errors have no other base class.
            raise HffslError(f"{file} is corrupt, or is not from `hffsl export`") from error
        self.manifest = parse_manifest(manifest_text, file)
        self.preprocessing = Preprocessing.from_manifest(self.manifest["preprocessing"])
        self.batch_size = get_batch_size(self.preprocessing.size)
        self.embedding_dim = int(self._session.get_outputs()[-1].shape[1])

    def embed(self, pixels: Pixels) -> FloatArray:
        return np.asarray(self._session.run(["embedding"], {INPUT_NAME: pixels})[0])

    def predict_proba(self, pixels: Pixels) -> FloatArray:
        return np.asarray(self._session.run(["probabilities"], {INPUT_NAME: pixels})[0])

    def rank(self, pixels: Pixels, k: int) -> Ranking:
        probabilities, *others = self._session.run([*OUTPUT_NAMES], {INPUT_NAME: pixels})
        indices = find_top_k(probabilities, k)
        return Ranking(indices, np.take_along_axis(probabilities, indices, 1), *others)


class OnnxClassifier(Predictor):
    """A predictor with the fixed classes of the graph in `file`."""

    def __init__(self, file: Path) -> None:
        if file.name == GRAPH and is_model_directory(file.parent):
            with wrap_errors(f"the model in {file.parent} is corrupt", *LOAD_ERRORS):
                self._backend, self.support_index = read_consistently(file.parent, _load_export)
        else:
            self._backend, self.support_index = OnnxBackend(file), None
        self.classes = self._backend.manifest["classes"]
        self.reference = Summary.from_manifest(self._backend.manifest)

    @property
    def backend(self) -> OnnxBackend:
        return self._backend


def _load_export(directory: Path) -> tuple[OnnxBackend, SupportIndex | None]:
    backend = OnnxBackend(directory / GRAPH)
    return backend, SupportIndex.load(directory, backend.manifest)
