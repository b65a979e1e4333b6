"""All that the front end uses of this back end."""

from ..runtime.core import dispatcher
from ..runtime.dispatch_tables import flat_plan, function_plan, reads_natively, tree_plan
from .runtime.loading import compile_graph, evaluate

__all__ = [
    "compile_graph",
    "dispatcher",
    "evaluate",
    "flat_plan",
    "function_plan",
    "reads_natively",
    "tree_plan",
]
