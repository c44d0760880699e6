"""`nn.Attention` written out with the oracle."""

import torch

from . import oracle


def attention_by_definition(module, x, mask=None):
    config = module.config
    q = module.q_proj(x).unflatten(-1, (config.num_heads, -1))
    k, v = (project(x).unflatten(-1, (-1, q.shape[-1])) for project in (module.k_proj, module.v_proj))
    if config.rotary_dim:
        steps = config.rotary_base ** -(torch.arange(0, config.rotary_dim, 2).double() / config.rotary_dim)
        angles = torch.outer(torch.arange(x.shape[1]).double(), steps).to(x.device)
        q, k = (oracle.rotate(t, angles.cos(), angles.sin(), config.rotary_interleaved) for t in (q, k))
    options = {"scale": config.softmax_scale, "window": config.window_size, "softcap": config.softcap, "mask": mask}
    outs = [oracle.attend(*sequence, causal=config.causal, **options)[0] for sequence in zip(q, k, v, strict=True)]
    return module.o_proj(torch.stack(outs).flatten(-2))
