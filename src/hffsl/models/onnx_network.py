"""An embedding network on ONNX Runtime. This module does not import torch."""

import os
import threading
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession, SessionOptions

from hffsl.errors import wrap_errors
from hffsl.imaging.decode import Pixels, Preprocessing
from hffsl.models.arrays import FloatArray
from hffsl.models.network import Architecture, Graph, Tensors
from hffsl.utils.concurrency import create_thread_pool, get_batch_size

INPUT_NAME = "pixels"
# For smaller images, waking a second thread takes longer than an operation.
MIN_PARALLEL_IMAGE_SIZE = 64
LOG_LEVEL_FATAL = 4

_session_lock = threading.Lock()


@dataclass(eq=False)
class OnnxNetwork:
    """A `Network` that runs `graph` with the weights `tensors` on the CPU."""

    architecture: Architecture
    preprocessing: Preprocessing
    graph: Graph
    tensors: Tensors = field(repr=False)
    _session: InferenceSession | None = field(default=None, init=False, repr=False)
    create_worker_pool = staticmethod(create_thread_pool)

    def __post_init__(self) -> None:
        self.dim, self.batch_size = self.graph.dim, get_batch_size(self.preprocessing.size)

    def __getstate__(self) -> dict[str, object]:
        """A session can be neither copied nor pickled."""
        return vars(self) | {"_session": None}

    def embed(self, pixels: Pixels) -> FloatArray:
        # Quantization takes its scale from the entire input, so each image is run alone.
        step, session = 1 if self.graph.is_quantized else self.batch_size, self._open_session()
        batches = np.split(pixels, range(step, len(pixels), step))
        return np.concatenate([session.run(None, {INPUT_NAME: batch})[0] for batch in batches])

    def get_tensors(self) -> Tensors:
        return self.tensors

    def _open_session(self) -> InferenceSession:
        """It is created on first use, since a stage often finds all embeddings in the cache."""
        # ONNX Runtime's errors have no other base class.
        with _session_lock, wrap_errors("the model's network.onnx is corrupt", Exception):
            if self._session is None:
                is_small = self.preprocessing.size < MIN_PARALLEL_IMAGE_SIZE
                self._session = create_session(self.graph.content, self.tensors, is_small)
            return self._session


def create_session(
    graph: bytes | Path, tensors: Tensors | None = None, is_single_threaded: bool = False
) -> InferenceSession:
    """Return a CPU session for `graph`, whose external data files are `tensors`, by name."""
    options = SessionOptions()
    options.log_severity_level = LOG_LEVEL_FATAL  # Errors are also raised.
    # Spinning threads would take the cores from the decoder threads.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # With the default of 0, ONNX Runtime pins threads to cores that a container may not have.
    options.intra_op_num_threads = 1 if is_single_threaded else os.cpu_count() or 1
    if tensors:
        buffers, sizes = (
            [*map(np.atleast_1d, tensors.values())],
            [x.nbytes for x in tensors.values()],
        )
        options.add_external_initializers_from_files_in_memory([*tensors], buffers, sizes)
    return InferenceSession(graph, options, ["CPUExecutionProvider"])
