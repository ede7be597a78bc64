"""What typing lacks in Python 3.10."""

import sys
from typing import TYPE_CHECKING, Any

__all__ = ["Self"]

if sys.version_info >= (3, 11):
    from typing import Self
elif TYPE_CHECKING:
    from typing_extensions import Self
else:
    Self = Any
