from einops import rearrange, repeat  # noqa: F401

from pureflash.bert_padding import *  # noqa: F403
