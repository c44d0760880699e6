from pureflash.fa3 import *  # noqa: F403
