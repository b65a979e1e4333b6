"""All that the front end uses of this back end."""

from .loading import compile_graph, evaluate
from .runtime.dispatcher import dispatcher
from .runtime.plans import flat_plan, function_plan, reads_natively, tree_plan

__all__ = [
    "compile_graph",
    "dispatcher",
    "evaluate",
    "flat_plan",
    "function_plan",
    "reads_natively",
    "tree_plan",
]
