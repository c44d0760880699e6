"""Small random models of the families whose attention differs."""

import torch
import transformers

import pureflash

SMALL = {
    "vocab_size": 97,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,  # so that attention is far from uniform
}
DECODER = SMALL | {"num_key_value_heads": 2, "head_dim": 64, "pad_token_id": 0, "eos_token_id": None, "bos_token_id": 1}
GEMMA = {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16, "sliding_window": 8}
OSS = {"num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": 8}
UNSLIDING = {"layer_types": ["full_attention"] * 2}
DECODERS = {
    "qwen3": DECODER,
    "mistral": DECODER | {"sliding_window": 8},
    "gemma2": DECODER | GEMMA,
    "gpt_oss": DECODER | OSS,
    # Only without sliding layers does transformers offer fast decode.
    "gemma2 unsliding": DECODER | GEMMA | UNSLIDING,
    "gpt_oss unsliding": DECODER | OSS | UNSLIDING,
}
ENCODERS = {"bert": SMALL, "vit": SMALL | {"image_size": 32, "patch_size": 8}}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build(family, implementation, dtype=torch.float32):
    """The same weights for every implementation and type."""
    pureflash.register()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family.split()[0], **(DECODERS | ENCODERS)[family])
    kind = transformers.AutoModelForCausalLM if family in DECODERS else transformers.AutoModel
    extra = {"experts_implementation": "eager"} if "oss" in family else {}
    model = kind.from_config(config, attn_implementation=implementation, **extra)
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(parameter, 1.0, 2.0)
    return model.to(DEVICE, dtype).eval()


def tokens(*shape):
    return torch.randint(2, 97, shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)
