"""The tuning constants of lowering and of the shared passes on the loop IR."""

from dataclasses import dataclass

from tracer.passes.cost_model import GraphCosts


@dataclass(frozen=True)
class LoopCosts(GraphCosts):
    """Each target's `CostModel` inherits these fields. Any positive values give a correct program.

    None is fitted: each default was set by hand, for the reason that is given with it.
    """

    # Bufferisation and lowering
    recompute_cost: int = 4
    """Additions that are repeated rather than stored. A vector's store and load take as long."""
    stencil_recompute_cost: int = 16
    """Additions that a stencil repeats, where storing would take another pass over the grid."""
    smallest_stencil_grid: int = 2**15
    """Elements from which a shifted array counts as a grid. Smaller ones stay in the cache."""
    most_inlined_cases: int = 27
    """Concatenated parts that one expression may choose from. A cube's ghost border has 27."""
    smallest_inlined_concatenation: int = 1024
    """Elements from which a concatenation is read in place. A shorter one is cheap to copy."""
    most_border_ratio: float = 1.25
    """Size of an array over that of its interior, up to which the rest is a thin border."""
    short_row_length: int = 8
    """Elements below which padded rows share one bounds test, since one fills no AVX2 vector."""
    fewest_jammed_values: int = 4
    """Shared values from which a concatenation's parts take one loop. Fusion copes with fewer."""
    longest_jammed_body: int = 1024
    """Operations in such a loop. More would mostly spill, and are slow to compile."""

    # Copy coalescing
    smallest_coalesced_result: int = 32 * 1024
    """Bytes from which a result is computed in place. One that fits L1 is cheap to copy."""

    # Loop fusion
    longest_fused_body: int = 160
    """Expressions in one loop. More spill registers, and take more than linear time to compile."""
    fusion_siblings_tried: int = 3
    """Earlier readers of a buffer that each reader is offered, which keeps the pass linear."""
    small_stage_volume: int = 1024
    """Points up to which a stage's arrays are in L1, so that fusion saves little traffic."""
    heavy_stage_body: int = 20
    """Expressions above which a small stage's arithmetic outweighs the call that fusion saves."""
    fused_vector_multiple: int = 16
    """Elements that must divide a part of a vector axis. AVX-512 holds so many float32 lanes."""
