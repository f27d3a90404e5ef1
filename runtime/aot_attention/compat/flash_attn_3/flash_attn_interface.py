"""The same functions under their newer name, `flash_attn_3.flash_attn_interface`."""

from . import *  # noqa: F403
from . import _flash_attn_backward as _flash_attn_backward
from . import _flash_attn_forward as _flash_attn_forward
