// Editing a graph's edges. Only those between neighbours in its chain are modelled.
#include "driver.h"

#if CUDA_VERSION >= 12030

namespace {

const CUgraphEdgeData ordinary_edge = {};
const CUgraphEdgeData programmatic_edge = {CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 0,
                                           CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};

Edge kind_of(const CUgraphEdgeData* data, size_t index) {
    if (!data || memcmp(&data[index], &ordinary_edge, sizeof *data) == 0) return Edge::ordinary;
    require(memcmp(&data[index], &programmatic_edge, sizeof *data) == 0);
    return Edge::programmatic;
}

Edge& edge_between(CUgraph graph, CUgraphNode from, CUgraphNode to) {
    std::vector<CUgraphNode_st>& nodes = driver.graphs.get(graph)->nodes;
    for (CUgraphNode node : {from, to}) {
        require(node >= nodes.data() && node < nodes.data() + nodes.size());
    }
    require(to == from + 1, CUDA_ERROR_NOT_SUPPORTED);
    return to->edge;
}

}  // namespace

extern "C" {

CUresult cuGraphGetEdges_v2(CUgraph graph, CUgraphNode* from, CUgraphNode* to,
                            CUgraphEdgeData* data, size_t* count) {
    return enter([&] {
        require(count && !from == !to && (from || !data));
        size_t found = 0;
        for (CUgraphNode_st& node : driver.graphs.get(graph)->nodes) {
            if (node.edge == Edge::none || (from && found == *count)) continue;
            bool is_ordinary = node.edge == Edge::ordinary;
            if (from) {
                require(data || is_ordinary, CUDA_ERROR_LOSSY_QUERY);
                from[found] = &node - 1;
                to[found] = &node;
            }
            if (data) data[found] = is_ordinary ? ordinary_edge : programmatic_edge;
            found++;
        }
        for (size_t index = found; from && index < *count; index++)
            from[index] = to[index] = nullptr;
        *count = found;
    });
}

CUresult cuGraphRemoveDependencies_v2(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                      const CUgraphEdgeData* data, size_t count) {
    return enter([&] {
        for (size_t index = 0; index < count; index++) {
            Edge& edge = edge_between(graph, from[index], to[index]);
            require(edge == kind_of(data, index));
            edge = Edge::none;
        }
    });
}

CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                   const CUgraphEdgeData* data, size_t count) {
    return enter([&] {
        for (size_t index = 0; index < count; index++) {
            Edge& edge = edge_between(graph, from[index], to[index]);
            Edge kind = kind_of(data, index);
            require(edge == Edge::none);
            if (kind == Edge::programmatic) {
                require(from[index]->task.target<KernelTask>() &&
                        to[index]->task.target<KernelTask>());
                require(driver.capability >= 90, CUDA_ERROR_NOT_SUPPORTED);
            }
            edge = kind;
        }
    });
}

}  // extern "C"

#endif
