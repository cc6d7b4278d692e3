"""Device selection, MPS locking and TF32, with torch's device queries and transfers mocked."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from hffsl.errors import HffslError
from hffsl.imaging.decode import Preprocessing
from hffsl.inference.backends.network import NetworkBackend
from hffsl.inference.classifier import Classifier
from hffsl.models.device import disable_tf32, select_device
from hffsl.models.torch_network import TorchNetwork
from hffsl.training.embedding_cache import hash_network
from tests.support.cuda import A100, CUDA_13, V100, mock_cuda_devices
from tests.support.models import CLASS_IMAGES, CPU, make_classifier

MPS = torch.device("mps")
APPLICATION_SETTINGS = {
    "default": (torch.backends, "fp32_precision", "none"),
    "global tf32": (torch.backends, "fp32_precision", "tf32"),
    "global ieee": (torch.backends, "fp32_precision", "ieee"),
    "convolution tf32": (torch.backends.cudnn.conv, "fp32_precision", "tf32"),
    "convolution ieee": (torch.backends.cudnn.conv, "fp32_precision", "ieee"),
    "matmul tf32": (torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "legacy matmul tf32": (torch.backends.cuda.matmul, "allow_tf32", True),
}


@pytest.mark.parametrize(
    ("architectures", "capabilities", "expected"),
    [
        (CUDA_13, [V100], "cpu"),
        (CUDA_13, [(7, 5)], "cuda"),
        (CUDA_13, [(8, 9)], "cuda"),
        (CUDA_13, [(10, 3)], "cuda"),
        (CUDA_13, [(13, 0)], "cpu"),
        (CUDA_13, [V100, A100], "cuda:1"),
        (["sm_86"], [A100], "cpu"),
        (["sm_90", "compute_90"], [(12, 0)], "cuda"),
        (["sm_90", "compute_90"], [A100], "cpu"),
        (["sm_90a"], [(9, 0)], "cuda"),
        (["sm_100a", "compute_100a"], [(10, 3)], "cpu"),
        (["sm_100f"], [(10, 3)], "cuda"),
        (["compute_100f"], [(12, 0)], "cpu"),
        (["gfx90a"], [(9, 0)], "cuda"),
        ([], [A100], "cuda"),
    ],
)
def test_auto_skips_cuda_devices_without_kernels(
    architectures, capabilities, expected, monkeypatch
):
    mock_cuda_devices(monkeypatch, architectures, capabilities)
    assert select_device() == torch.device(expected)


def test_explicit_cuda_without_kernels_raises(monkeypatch):
    mock_cuda_devices(monkeypatch, CUDA_13, [V100])
    with pytest.raises(HffslError, match=r"no kernels for Tesla V100 \(.* 7\.0\), only for sm_75"):
        select_device("cuda")
    assert select_device("cpu") == CPU


@pytest.fixture
def mps_thread_counts(monkeypatch):
    """Simulate MPS on the CPU. Return the number of threads using it during each call."""
    active_threads, thread_counts = set(), []
    transfer, forward = torch.Tensor.to, TorchNetwork.forward

    def record_call(result):
        active_threads.add(threading.get_ident())
        time.sleep(0.001)  # Lets other threads run.
        thread_counts.append(len(active_threads))
        active_threads.remove(threading.get_ident())
        return result

    def transfer_to(tensor, *arguments, **options):
        is_mps = arguments[:1] == (MPS,)
        return record_call(tensor) if is_mps else transfer(tensor, *arguments, **options)

    def transfer_to_cpu(tensor):
        # The class weights and the tensors that are already copied stay on the CPU.
        is_on_device = tensor.ndim == 4 and not hasattr(tensor, "is_copy")
        copy = (record_call(tensor) if is_on_device else tensor).clone()
        copy.is_copy = True
        return copy

    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(TorchNetwork, "device", MPS)
    monkeypatch.setattr(TorchNetwork, "batch_size", 1)
    monkeypatch.setattr(
        TorchNetwork, "forward", lambda *arguments: record_call(forward(*arguments))
    )
    monkeypatch.setattr(torch.Tensor, "to", transfer_to)
    monkeypatch.setattr(torch.Tensor, "cpu", transfer_to_cpu)
    monkeypatch.setattr(NetworkBackend, "create_worker_pool", lambda _: ThreadPoolExecutor(2))
    return thread_counts


def test_mps_is_used_by_one_thread_at_a_time(mps_thread_counts, tmp_path):
    model = make_classifier()
    model.save(tmp_path / "saved")
    operations = [
        partial(model.predict, CLASS_IMAGES * 8),
        partial(model.embed, CLASS_IMAGES * 8),
        partial(Classifier.load, tmp_path / "saved", "mps"),
        partial(model.save, tmp_path / "copy"),
        partial(hash_network, model.network),
    ]
    with ThreadPoolExecutor(len(operations)) as pool:
        list(pool.map(lambda operation: operation(), operations))
    assert max(mps_thread_counts) == 1


@pytest.mark.usefixtures("mps_thread_counts")
def test_images_are_decoded_in_parallel_on_mps(monkeypatch):
    model, decode = make_classifier(), Preprocessing.decode
    barrier = threading.Barrier(2, timeout=30)

    def decode_in_pairs(*arguments):
        if threading.current_thread() is not threading.main_thread():
            barrier.wait()
        return decode(*arguments)

    monkeypatch.setattr(Preprocessing, "decode", decode_in_pairs)
    assert len(model.predict([CLASS_IMAGES[0].resize((200, 200))] * 4)) == 4


def get_tf32_settings():
    """Return cuDNN's flags and the stored precisions, in which inherited values are unresolved."""
    cudnn = torch.backends.cudnn
    flags = cudnn.enabled, cudnn.benchmark, cudnn.deterministic
    return flags, torch.backends._get_fp32_precision_state()


@pytest.fixture(params=APPLICATION_SETTINGS.values(), ids=list(APPLICATION_SETTINGS))
def application_setting(request):
    """Change one of torch's precision settings for the duration of a test."""
    default_state = torch.backends._get_fp32_precision_state()
    setattr(*request.param)
    yield
    torch.backends._set_fp32_precision_state(default_state)


def is_tf32_disabled():
    matmul, convolution = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    return matmul.fp32_precision == "ieee" and convolution.fp32_precision != "tf32"


@pytest.mark.usefixtures("application_setting")
def test_disable_tf32_restores_settings_after_nested_use_and_exception():
    expected = get_tf32_settings()
    with disable_tf32():
        with disable_tf32():
            assert is_tf32_disabled()
        assert is_tf32_disabled()
    assert get_tf32_settings() == expected
    with pytest.raises(KeyError), disable_tf32():
        raise KeyError
    assert get_tf32_settings() == expected


@pytest.mark.usefixtures("application_setting")
def test_disable_tf32_restores_settings_across_threads():
    def check_in_context(_index):
        with disable_tf32():
            time.sleep(0.001)  # Lets other threads run.
            return is_tf32_disabled()

    expected = get_tf32_settings()
    with ThreadPoolExecutor(4) as pool:
        assert all(list(pool.map(check_in_context, range(40))))
    assert get_tf32_settings() == expected
