"""The tuning constants of the passes on the graph IR, which each target's `CostModel` inherits."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GraphCosts:
    """Any positive values give a correct program. They change only its speed and its rounding.

    None is fitted: each was set by hand, for the reason beside it.
    """

    largest_folded: int = 4096
    """In elements. A larger constant costs about as much to load as to compute again."""
    largest_rematerialised: int = 16
    """In elements. A constant of this size is made inside a loop, and stays in registers."""
    most_sliced_pieces: int = 3
    """In pieces. A slice is joined anew from as many as a roll or a ghost border has."""
    smallest_regrouping_gain: int = 4
    """In terms for each element of the largest factor. It pays for working in float64."""
    smallest_checked_sum: int = 4096
    """In terms. So many pay for checking the range of float64 factors, and for a branch."""
    smallest_split_sum: int = 2**16
    """In elements. A smaller array stays in cache, where a pass costs no more than a sum."""
    smallest_sparsity: int = 256
    """In zeros for each element. A padding is then a scatter, and a scatter is worth repeating."""
    smallest_narrowed_index: int = 4096
    """In starts. So many leave the first cache as int64, and are kept as int32."""
    most_framed_ratio: float = 1.25
    """In elements for each one updated. A grid's interior is then best fused with its stencil."""
    merge_element_cost: float = 0.5
    """In elements of a dense update, it is the cost of merging one element of a sparse one."""
    merge_slot_cost: float = 16.0
    """In elements of a dense update, it is the cost of the random accesses to find a row's slot."""
    smallest_deep_convolution: int = 8
    """In terms of each tap's product. From a vector's worth on, multiplying zeros has a cost."""
    most_overhang_waste: float = 1.2
    """In terms for each useful one. Beyond it, a deep product is better added up tap by tap."""
    most_fission_growth: float = 4.0
    """In multiples of the rows that a scan reads and writes. It bounds the memory of new stacks."""
    fission_stack_per_matrix: float = 2.0
    """In bytes stacked for each of a matrix that a step is spared, which it reads and may write."""
    smallest_fission_matrix: int = 64
    """In elements. A smaller matrix stays in registers, where a step's product costs no traffic."""
    fission_vector_width: int = 8
    """In elements, as AVX2 has of float32. Work on fewer is better vectorised across the steps."""
    smallest_fission_chain: int = 16
    """In dependent instructions. A shorter chain costs less than storing and loading its result."""
