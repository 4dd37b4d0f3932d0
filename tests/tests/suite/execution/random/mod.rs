//! Differential testing: random modules, compiled in random ways, against the evaluator. See `docs/testing.md`.

mod arguments;
mod driven;
mod edit;
mod generate;
mod shrink;
mod slack;
mod trial;

use std::collections::BTreeSet;
use std::ops::Range;

use hlofuse_hlo_ir::{ArrayLiteral, BinaryOp, ElementType, Op, UnaryOp, verify};

use super::values::seeds_from;
use trial::Trial;

fn check_seeds(seeds: Range<u64>) {
    let [mut checked, mut total] = [0; 2];
    for seed in seeds {
        let trial = Trial::of_seed(seed);
        println!("seed {seed}:\n{trial}");
        let coverage = trial.run().expect("generated loops end").coverage;
        [checked, total] = [checked + coverage[0], total + coverage[1]];
    }
    assert!(checked * 4 > total * 3, "only {checked} of {total} elements were checked");
}

#[test]
fn first_seeds() {
    check_seeds(0..12);
}

#[test]
fn further_seeds() {
    check_seeds(12..24);
}

/// Those of the first seeds that have a loop, or of a range such as `HLOFUSE_LOOP_SEEDS=100..900`.
#[test]
fn seeds_with_loops() {
    let mut loop_kernels = 0;
    for seed in seeds_from("HLOFUSE_LOOP_SEEDS", 24..48) {
        let trial = Trial::of_seed(seed);
        if trial.module.computations().flat_map(|it| it.1.iter()).any(|it| matches!(it.1.op, Op::While { .. })) {
            println!("seed {seed}:\n{trial}");
            let compilations = trial.run().expect("generated loops end").compilations;
            let reports = compilations.iter().flat_map(|compilation| compilation.kernels());
            loop_kernels += reports.filter(|report| report.kind == hlofuse::Kind::LoopKernel).count();
        }
    }
    assert!(loop_kernels > 0);
}

/// Each of these once failed.
macro_rules! shrunk {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            let trial = Trial::parse(include_str!(concat!("../../../../modules/shrunk/", stringify!($name), ".hlo")));
            trial.run().expect("its loops end");
        }
    )*};
}

shrunk! {
    complex_extremes contracted_tie conversion_to_the_same_type crossed_reductions_in_small_tiles order_of_nans
    padding_without_a_zero power_of_signalling_nan streamed_sum_overflows strict_sum_of_sums total_order_reducer
    window_padding_is_not_init quotient_that_is_also_a_result quotient_whose_maximum_is_converted
    donated_to_a_result_that_ignores_it donated_to_a_result_without_one_component donated_to_crossed_components
    scatter_that_crosses_its_arrays
}

#[test]
fn generated_modules_are_valid_and_use_every_operation_and_type() {
    let mut seen = BTreeSet::new();
    for seed in 0..1500 {
        let module = Trial::of_seed(seed).module;
        verify(&module).unwrap_or_else(|error| panic!("seed {seed}: {error}\n{module}"));
        for (_, instruction) in module.computations().flat_map(|(_, computation)| computation.iter()) {
            seen.insert(instruction.op.opcode());
            seen.extend(instruction.shape.leaves().iter().map(|leaf| leaf.element_type().name()));
        }
    }
    let others = "bitcast bitcast-convert broadcast call clamp compare concatenate conditional convert convolution copy \
        dot dynamic-slice dynamic-update-slice fusion gather iota map pad reduce reduce-precision reduce-window reshape \
        reverse scaled-dot scan scatter select select-and-scatter slice sort topk transpose while \
        cholesky custom-call fft ragged-dot rng-bit-generator stochastic-convert triangular-solve";
    let all = (UnaryOp::ALL.iter().map(|op| op.name()).chain(BinaryOp::ALL.iter().map(|op| op.name())))
        .chain(ElementType::ALL.iter().map(|ty| ty.name()).chain(others.split_whitespace()));
    assert_eq!(all.filter(|name| !seen.contains(name)).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn slack_is_only_what_the_liberties_allow() {
    let module = "add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT sum = f32[] add(a, b) }
        ENTRY main {
          x = f32[2] parameter(0)
          zero = f32[] constant(0)
          total = f32[] reduce(x, zero), dimensions={0}, to_apply=add
          curve = f32[] tanh(total)
          again = f32[] tanh(total)
          is_equal = pred[] compare(curve, again), direction=EQ
          ROOT all = (f32[], f32[], pred[]) tuple(total, curve, is_equal)
        }";
    let arguments = [super::values::array(ElementType::F32, [3.0, -2.0])];
    let known = slack::evaluate(&module.parse().unwrap(), &arguments, false).unwrap();
    let passes = |result: usize, value: f32, ulps: u32| {
        known[result].judge(&ArrayLiteral::from_fn(ElementType::F32, [], |_| (value.to_bits() + ulps).into())).is_ok()
    };
    assert!(passes(0, 1.0, 0) && !passes(0, 1.0, 1));
    assert!(passes(1, 1f32.tanh(), 4) && !passes(1, 1f32.tanh(), 20));
    assert_eq!(known[2].coverage(), [0, 1]);
}

#[test]
fn a_failure_shrinks_to_the_instruction_at_fault() {
    let fails = |trial: &Trial| {
        let mut instructions = trial.module.computations().flat_map(|(_, computation)| computation.iter());
        instructions.any(|(_, instruction)| matches!(instruction.op, Op::Reverse { .. }))
    };
    let large = (0..).map(Trial::of_seed).find(|trial| fails(trial) && shrink::size(&trial.module) > 30).unwrap();
    let small = shrink::shrink(large, |candidate| Some(fails(candidate)));
    assert!(fails(&small) && shrink::size(&small.module) == 2 && small.settings.builds.len() == 1, "{small}");
}
