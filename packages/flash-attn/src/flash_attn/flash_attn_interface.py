import flash_attn_2_cuda as flash_attn_gpu  # noqa: F401

from pureflash.flash_attn_interface import *  # noqa: F403
