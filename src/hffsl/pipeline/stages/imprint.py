"""Selects the network, and appends the novel classes."""

import json

from hffsl.config.schema import Params
from hffsl.evaluation.network_selection import Selection, select_network
from hffsl.inference.classifier import Classifier
from hffsl.pipeline.artifacts import open_dataset
from hffsl.pipeline.spec import StageResult
from hffsl.training.embedding_cache import EmbeddingCache
from hffsl.training.imprint import imprint
from hffsl.utils.files import write_atomic
from hffsl.workspace.paths import Workspace


def run(workspace: Workspace, params: Params) -> StageResult:
    pretrained = Classifier.load(workspace.pretrained, params.workers.device)
    dataset, file = open_dataset(workspace), workspace.network_selection
    previous = Selection(**json.loads(file.read_bytes())) if file.exists() else None
    model, selection = select_network(pretrained, dataset, params, previous)
    write_atomic(file, selection.to_json())
    cache = EmbeddingCache(dataset, model.network)
    model = imprint(model, dataset, params, cache)
    is_pretrained = model.network is pretrained.network
    model.save(workspace.imprinted, network_from=workspace.pretrained if is_pretrained else None)
    message = (
        f"{len(model.classes):,} classes, {len(cache.computed_digests):,} images newly embedded"
    )
    return StageResult("; ".join(filter(None, [message, selection.describe()])))
