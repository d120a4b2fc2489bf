"""Tests of the Muon optimizer."""

import pytest
import torch

from segcore.training.muon import Muon, orthogonalize

HYPERPARAMETERS = {"momentum": 0.9, "weight_decay": 0.1}


def test_muon_matches_pytorch_muon():
    torch.manual_seed(0)
    kernel = torch.randn(16, 8, 3, 3).contiguous(memory_format=torch.channels_last).requires_grad_()
    initial = kernel.detach().flatten(1).clone()
    reference = initial.clone().requires_grad_()
    optimizer = Muon([kernel], lr=0.01, block_size=128, **HYPERPARAMETERS)
    reference_optimizer = torch.optim.Muon(
        [reference], lr=0.01, ns_steps=4, adjust_lr_fn="match_rms_adamw", **HYPERPARAMETERS
    )
    for _ in range(3):
        kernel.grad = torch.randn_like(kernel)
        reference.grad = kernel.grad.flatten(1).clone()
        optimizer.step()
        reference_optimizer.step()
    assert (kernel.flatten(1) - reference).norm() < 0.05 * (reference - initial).norm()


@pytest.mark.parametrize("seed", range(5))
def test_padding_does_not_change_updates(monkeypatch, seed):
    """The parameters include wide, tall and block-split kernels, and a linear layer. The first has no gradient."""
    monkeypatch.setattr("segcore.training.muon.has_native_bf16", lambda _: False)
    torch.manual_seed(seed)
    channel_counts = torch.randint(4, 40, (8, 2)).tolist()
    shapes = [(8, 8)]
    shapes += [(*counts, 3, 3) for counts in channel_counts[:4]]
    shapes += [(*counts, 1, 1) for counts in channel_counts[4:]]
    shapes += [(32, 5, 3, 3), (32, 7)]
    initial = [torch.randn(shape) for shape in shapes]
    padded = [tensor.clone().requires_grad_() for tensor in initial]
    unpadded = [tensor.clone().requires_grad_() for tensor in initial]
    padded_optimizer = Muon(padded, lr=0.1, block_size=16, pad=True, **HYPERPARAMETERS)
    unpadded_optimizer = Muon(unpadded, lr=0.1, block_size=16, pad=False, **HYPERPARAMETERS)
    for _ in range(2):
        for padded_parameter, unpadded_parameter in zip(padded[1:], unpadded[1:], strict=True):
            padded_parameter.grad = torch.randn_like(padded_parameter)
            unpadded_parameter.grad = padded_parameter.grad.clone()
        padded_optimizer.step()
        unpadded_optimizer.step()
    torch.testing.assert_close(padded, unpadded, atol=1e-3, rtol=0)
    assert torch.equal(padded[0], initial[0])
    assert not any(map(torch.equal, padded[1:], initial[1:]))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 0.15)])
@pytest.mark.parametrize("shape", [(32, 288), (128, 1152), (48, 48), (64, 12)])
@pytest.mark.parametrize("spectral_decay", [0, 1, 3])
def test_orthogonalize_matches_direct_newton_schulz_iteration(dtype, tolerance, shape, spectral_decay):
    """Gradients often have nearly rank one, which is where the Gram matrix loses the most precision."""
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(2, *shape), full_matrices=False)
    singular_values = torch.arange(1.0, min(shape) + 1) ** -spectral_decay
    matrices = ((left * singular_values) @ right).to(dtype)
    expected = matrices.double() / matrices.double().norm(dim=(1, 2), keepdim=True)
    for _ in range(4):
        gram = expected @ expected.mT
        expected = 3.4445 * expected + (-4.775 * gram + 2.0315 * gram @ gram) @ expected
    actual = orthogonalize(matrices).double()
    assert (actual - expected).norm() < tolerance * expected.norm()
    assert torch.linalg.matrix_norm(actual, 2).max() < 1.3
