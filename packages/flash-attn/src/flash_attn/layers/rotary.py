from pureflash.rotary import *  # noqa: F403
