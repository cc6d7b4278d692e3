import os
from unittest.mock import Mock

import pytest
import torch

from hffsl.config.schema import Params
from hffsl.errors import HffslError
from hffsl.models.device import select_device
from hffsl.pipeline import launcher
from tests.support.cuda import A100, CUDA_13, V100, mock_cuda_devices


def test_launcher_uses_only_cuda_devices_with_kernels(monkeypatch, tmp_path):
    mock_cuda_devices(monkeypatch, CUDA_13, [A100, V100, A100])
    monkeypatch.setattr(launcher, "start_processes", Mock(side_effect=AssertionError))
    params = Params.model_validate({"workers": {"processes": 3}})
    with pytest.raises(HffslError, match=r"workers\.processes is 3, .* 2"):
        launcher.launch_stage("pretrain", Mock(), params)

    monkeypatch.setattr(os, "environ", {"RANK": "1", "WORLD_SIZE": "2"})
    monkeypatch.setattr(torch.cuda, "set_device", Mock())
    monkeypatch.setattr(torch.distributed, "init_process_group", Mock())
    launcher.join_process_group(tmp_path, select_device())
    torch.cuda.set_device.assert_called_once_with(2)
