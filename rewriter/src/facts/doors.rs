//! How each block of a module can be reached from outside its function.

use super::{BlockId, Exit, Graph};

pub struct Doors {
    pub is_called: Vec<bool>,
    is_jumped_to: Vec<bool>,
}

impl Doors {
    pub fn of(graph: &Graph) -> Self {
        let none = || vec![false; graph.blocks.len()];
        let mut doors = Self { is_called: none(), is_jumped_to: none() };
        for block in &graph.blocks {
            if let Exit::Call(Some(callee)) = block.exit {
                doors.is_called[callee] = true;
            }
            for next in block.local_successors().chain(block.next) {
                doors.is_jumped_to[next] |= graph.blocks[next].function != block.function;
            }
        }
        doors
    }

    /// Whether anything leads to the block but its own function's direct jumps.
    pub fn is_door(&self, graph: &Graph, block: BlockId) -> bool {
        graph.blocks[block].is_open || self.is_called[block] || self.is_jumped_to[block]
    }

    /// Whether the block starts a frame of its own.
    pub fn is_start(&self, graph: &Graph, block: BlockId) -> bool {
        let first = graph.functions[graph.blocks[block].function].blocks[0];
        // A pointer to a later block may be a label.
        self.is_called[block] || (graph.blocks[block].is_pointed_to && block == first)
    }

    /// Whether control stays in its frame as it goes from one block to the other.
    pub fn stays(&self, graph: &Graph, from: BlockId, to: BlockId) -> bool {
        graph.blocks[from].function == graph.blocks[to].function && !self.is_start(graph, to)
    }
}
