"""Tests of selecting and activating a GPU, with ``torch.cuda`` mocked."""

import pytest
import torch

from segcore import UserError
from segcore.runtime.device import activate_device, select_device


@pytest.fixture(params=[(False, (9, 0), "driver is too old"), (True, (7, 0), "needs sm_75")])
def unusable_gpu_reason(request, monkeypatch):
    """Mock a GPU that PyTorch cannot use, and return the reason that segcore is expected to report."""
    is_available, capability, reason = request.param
    return_values = {
        "is_available": is_available,
        "device_count": 1,
        "get_device_capability": capability,
        "get_device_name": "Tesla",
        "get_arch_list": ["sm_75", "sm_90a", "sm_120", "compute_120"],
    }
    for name, return_value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, return_value=return_value: return_value)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    return reason


def test_auto_device_falls_back_to_cpu_for_unusable_gpu(unusable_gpu_reason, capsys):
    assert select_device("auto") == torch.device("cpu")
    assert unusable_gpu_reason in capsys.readouterr().err


def test_cuda_device_raises_user_error_for_unusable_gpu(unusable_gpu_reason):
    """Ray workers request ``cuda``, and a ``UserError`` is not retried."""
    with pytest.raises(UserError, match=unusable_gpu_reason):
        select_device("cuda")


def test_cuda_is_initialized_before_indexed_device_is_set(monkeypatch):
    calls = []
    for name in ("init", "set_device"):
        monkeypatch.setattr(torch.cuda, name, lambda *args, name=name: calls.append((name, *args)))
    activate_device(torch.device("cuda:1"))
    assert calls == [("init",), ("set_device", torch.device("cuda:1"))]
