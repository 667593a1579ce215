//! Groups the tape's operations into chains that run as one instruction.

use super::{Network, Op, Value, Window};

/// An operation, and those after it that never see memory. The order of the fields is the order of execution.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Chain {
    pub head: Value,
    /// A batch norm that is folded into the layer at the head.
    pub norm: Option<Value>,
    pub mfm: Option<Value>,
    pub pool: Option<Value>,
    /// The tensor that is added, which an earlier chain gives.
    pub residual: Option<Value>,
    pub relu: Option<Value>,
    pub output: Value,
}

/// The chains that `outputs` depend on, in an order that can be executed.
pub(super) fn fuse(network: &Network, outputs: &[Value], training: bool) -> Vec<Chain> {
    let mut readers = vec![Vec::new(); network.values().len()];
    let mut pending = vec![false; readers.len()];
    for value in network.values().rev() {
        pending[value.0] = outputs.contains(&value) || !readers[value.0].is_empty();
        for input in network.op(value).inputs().into_iter().filter(|_| pending[value.0]) {
            readers[input.0].push(value);
        }
    }
    let mut chains: Vec<Chain> = Vec::new();
    for head in network.values() {
        if !pending[head.0] {
            continue;
        }
        let mut output = head;
        // Takes the next operation into the chain, if it is the only reader and `accept` has a use for it.
        let mut extend = |accept: &dyn Fn(Value, Op) -> Option<Value>| {
            let &[reader] = &readers[output.0][..] else { return None };
            let found = accept(reader, network.op(reader)).filter(|_| !outputs.contains(&output))?;
            pending[reader.0] = false;
            output = reader;
            Some(found)
        };
        // A sum joins the chain of whichever operand is computed last.
        let residual = |_, op| match op {
            Op::Add { left, right } => {
                [left, right].into_iter().find(|&it| chains.iter().any(|c| c.output == it))
            }
            _ => None,
        };
        let relu = |value, op| matches!(op, Op::Relu { .. }).then_some(value);
        let mut chain =
            Chain { head, norm: None, mfm: None, pool: None, residual: None, relu: None, output: head };
        match network.op(head) {
            Op::Conv { .. } | Op::Linear { .. } => {
                let shape = network.shape(head);
                chain.mfm = extend(&|value, op| matches!(op, Op::Mfm { .. }).then_some(value));
                if chain.mfm.is_some() && shape.height.is_multiple_of(2) && shape.width.is_multiple_of(2) {
                    chain.pool = extend(&|value, op| {
                        matches!(op, Op::MaxPool { window: Window::HALVING, plus_mean: false, .. })
                            .then_some(value)
                    });
                }
                // A backward pass would need the sums, and the ReLU's gradient taken before the layer's.
                let folds = !training && chain.mfm.is_none();
                chain.norm =
                    extend(&|value, op| (folds && matches!(op, Op::BatchNorm { .. })).then_some(value));
                chain.residual = extend(&residual);
                chain.relu = extend(&|value, op| relu(value, op).filter(|_| folds));
            }
            Op::BatchNorm { .. } => {
                chain.residual = extend(&residual);
                chain.relu = extend(&relu);
            }
            _ => {}
        }
        chains.push(Chain { output, ..chain });
    }
    chains
}
