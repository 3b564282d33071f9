"""Reduces the operator count and the Python overhead of decoder layers.

In a small model on a CPU, these cost a third of a decode pass. No class or global of transformers is changed,
and a norm or RoPE function is replaced only if ours gives the same output on a test input.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from operator import attrgetter
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

_ROPE_FUNCTION_NAME = "apply_rotary_pos_emb"


def find_decoder_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def reduce_layer_overhead(model: nn.Module) -> None:
    """Change the decoder layers of `model` in place. They must run in float32 on a CPU."""
    for module in dict.fromkeys(module for layer in find_decoder_layers(model) for module in layer.modules()):
        if module._forward_hooks or isinstance(module, nn.ModuleList):
            continue
        children = dict(module.named_children())
        if type(module).__name__.endswith("RMSNorm"):
            _replace_rms_norm(module)
        elif children and "forward" not in vars(module):
            module.forward = MethodType(_get_bare_forward(type(module).forward), module)
        vars(module).update(children)  # avoids the slow `nn.Module.__getattr__`
        module_class: type = type(module)
        module.__class__ = _create_direct_call_class(module_class)


@cache
def _create_direct_call_class(module_class: Any) -> Any:
    """Return a subclass whose instances call `forward` without the hook dispatch of `nn.Module`."""
    return type(module_class.__name__, (module_class,), {"__call__": property(attrgetter("forward"))})


def _create_test_input(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _replace_rms_norm(module: Any) -> None:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    weight = getattr(module, "weight", None)
    takes_one_input = len(inspect.signature(module.forward).parameters) == 1
    if eps is None or not isinstance(weight, nn.Parameter) or weight.dim() != 1 or not takes_one_input:
        return
    x = _create_test_input(1, 2, len(weight)) * eps**0.5  # small enough for `eps` to matter
    expected = module(x)
    for scale in (weight.data, weight.data + 1):  # Gemma and Qwen3.5 store the scale minus one
        forward = _build_rms_norm(scale, eps)
        if torch.allclose(forward(x), expected, rtol=1e-5, atol=1e-7):
            module.forward = forward
            return


def _build_rms_norm(scale: Tensor, eps: float) -> Callable[[Tensor], Tensor]:
    """Use sqrt(mean(x**2) + eps) = hypot(norm(x), sqrt(size * eps)) / sqrt(size)."""
    size = len(scale)
    scale = scale * size**0.5
    min_norm = torch.tensor((size * eps) ** 0.5)
    return lambda x: (x / torch.linalg.vector_norm(x, 2, -1, True).hypot_(min_norm)).mul_(scale)


@cache
def _get_bare_forward(decorated_forward: Any) -> Any:
    """Return `forward` without its decorators, which serve training and hub kernels, and with our RoPE."""
    forward = inspect.unwrap(decorated_forward)
    stock_rope = forward.__globals__.get(_ROPE_FUNCTION_NAME)
    if _ROPE_FUNCTION_NAME not in forward.__code__.co_names or not _is_standard_rope(stock_rope):
        return forward
    patched_globals = forward.__globals__ | {_ROPE_FUNCTION_NAME: partial(_apply_rope, stock_rope)}
    patched = FunctionType(forward.__code__, patched_globals, None, forward.__defaults__, forward.__closure__)
    patched.__kwdefaults__ = forward.__kwdefaults__
    return patched


def _is_standard_rope(stock_rope: Any) -> bool:
    query, key = _create_test_input(2, 1, 2, 3, 8)
    cos, sin = _create_test_input(2, 1, 3, 8)
    try:
        expected = torch.stack(stock_rope(query, key, cos, sin))
    except (RuntimeError, TypeError, IndexError):  # it takes other arguments
        return False
    actual = torch.stack(_apply_rope(stock_rope, query, key, cos, sin))
    return actual.shape == expected.shape and torch.allclose(actual, expected, atol=1e-5)


def _apply_rope(
    stock_rope: Callable[..., Any],
    query: Tensor,  # [1, num_heads, num_tokens, head_dim]
    key: Tensor,  # [1, num_kv_heads, num_tokens, head_dim]
    cos: Tensor,  # [1, num_tokens, head_dim]
    sin: Any,  # [1, num_tokens, head_dim]; all layers receive the same tensor
    *args: Any,
    **kwargs: Any,
) -> Any:
    head_dim = query.shape[-1]
    if args or kwargs or cos.shape[-1] != head_dim:
        return stock_rope(query, key, cos, sin, *args, **kwargs)
    # Rolling by half of `head_dim` and negating the first half equals transformers' `rotate_half`.
    half_dim = head_dim // 2
    if not hasattr(sin, "signed_copy"):
        sin.signed_copy = torch.cat([-sin[..., :half_dim], sin[..., half_dim:]], -1)
    heads = torch.cat([query, key], 1)
    rotated = heads.roll(half_dim, -1).mul_(sin.signed_copy).addcmul_(heads, cos)
    return rotated.split_with_sizes([query.shape[1], key.shape[1]], 1)
