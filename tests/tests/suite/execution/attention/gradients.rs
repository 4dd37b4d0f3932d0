//! Attention under `jax.vjp`, in the spellings of `tests/modules/gradients/export.py`, and other chains of dots.

use hlofuse::Compilation;
use hlofuse_hlo_ir::{Op, sequenced_computations};

use super::{BATCH, check, crowded, paths};
use crate::execution::case::{Case, as_ampere, device};

macro_rules! module {
    ($name:ident) => {
        Case::module(include_str!(concat!("../../../../modules/gradients/", stringify!($name), ".hlo")))
    };
}

/// For Hopper and for Ampere, both so slow that no launch is worth saving.
fn programs(case: &Case) -> [Compilation; 2] {
    let hopper = device().description().clone();
    [hopper.clone(), as_ampere(&hopper)].map(|device| case.compile_for(&case.module, &crowded(&device, 2)))
}

/// How many kernels store an array of floats that has at least this many elements.
fn large_results(compilation: &Compilation, elements: i64) -> usize {
    let module = compilation.fused();
    let all = sequenced_computations(module).into_iter().flat_map(|id| module[id].iter());
    let arrays = all.filter(|(_, it)| matches!(it.op, Op::Fusion { .. })).flat_map(|(_, it)| it.shape.leaves());
    arrays.filter(|array| array.element_type().is_float() && array.element_count() >= elements).count()
}

/// Checks both programs, that no more of their kernels multiply than should, and how many arrays as large as the `scores` they store.
#[track_caller]
fn check_gradient(case: &Case, scores: i64, [multiplying, stored]: [usize; 2]) {
    let programs = programs(case);
    case.check_with(&[&programs[0], &programs[1]]);
    for program in &programs {
        let found = paths(program).into_iter().filter(|path| !path.is_empty()).count();
        assert!((2..=multiplying).contains(&found), "{found} kernels multiply: {}", program.fused());
        assert_eq!(large_results(program, scores), stored, "{}", program.fused());
    }
}

const SCORES: i64 = 260 * 260;

macro_rules! spellings {
    ($($name:ident: $scores:expr, $counts:expr;)*) => {$(
        #[test]
        fn $name() {
            check_gradient(&module!($name), $scores, $counts);
        }
    )*};
}

spellings! {
    causal: SCORES, [3, 0];
    causal_f32: SCORES, [3, 0];
    checkpointed: SCORES, [4, 0];
    capped_window: SCORES, [3, 0];
    by_hand: SCORES, [5, 0];
    biased: 2 * 72 * 72, [5, 1];
    dropped: SCORES, [4, 1];
    grouped: 2 * SCORES, [3, 0];
    flax_dropout: SCORES, [3, 0];
    scanned: SCORES, [4, 0];
    cross: 2 * 2 * 77 * 80 + 1, [3, 0];
}

/// The segments are short, or padding ends them, or one comes back far behind, or there is only one.
#[test]
fn segments_bound_the_keys_whatever_their_ids() {
    let skipping = |it: &Compilation| it.kernels().iter().filter(|it| it.schedule.contains("a repair kernel")).count();
    let [plain, programs] = [module!(causal), module!(packed)].map(|case| programs(&case));
    for (plain, program) in plain.iter().zip(&programs) {
        assert!(skipping(program) >= skipping(plain).max(2), "{}", program.fused());
        assert!(program.fused().to_string().contains("direction=LE"));
    }
    let patterns: [fn(usize) -> usize; 4] =
        [|at| at / 23, |at| if at < 200 { 1 + at / 70 } else { 0 }, |at| at / 50 % 4, |_| 7];
    for id in patterns {
        module!(packed).filled("arguments_3_.1", |at| id(at) as f64).check_with(&[&programs[0], &programs[1]]);
    }
}

/// A tile that is skipped has weights of 0, and 0 times infinity is NaN.
#[test]
fn what_is_not_finite_reaches_the_gradients_through_skipped_tiles() {
    for make in [|| module!(causal), || module!(capped_window)] {
        let (plain, programs) = (make(), programs(&make()));
        let faults = [(0, 5, f64::NAN), (1, 4150, f64::NAN), (2, 4150, f64::NAN), (3, 5, f64::INFINITY)];
        for (argument, at, value) in faults {
            let (name, old) = (format!("arguments_{argument}_.1"), &plain.arguments[argument]);
            let case = make().filled(&name, |i| if i == at { value } else { old.get_f64(i) });
            case.check_with(&[&programs[0], &programs[1]]);
        }
    }
}

/// Scores far below a finite mask give the masked keys all the weight.
#[test]
fn masked_keys_may_have_weights_in_a_gradient() {
    let case = module!(causal).filled("arguments_0_.1", |i| if i < 64 { 2f64.powi(52) } else { 0.0 });
    let case = case.filled("arguments_1_.1", |i| -(2f64.powi(52)) * (1.0 + (i % 7) as f64 / 4.0));
    let programs = programs(&case);
    case.check_with(&[&programs[0], &programs[1]]);
}

#[test]
fn weights_from_a_given_log_of_the_sum() {
    let body = format!(
        "q = bf16[2,200,32] parameter(0)
        k = bf16[2,300,32] parameter(1)
        v = bf16[2,300,48] parameter(2)
        lse = f32[2,200] parameter(3)
        s = f32[2,200,300] dot(q, k), {BATCH}, lhs_contracting_dims={{2}}, rhs_contracting_dims={{2}}
        shift = f32[2,200,300] broadcast(lse), dimensions={{0,1}}
        x = f32[2,200,300] subtract(s, shift)
        e = f32[2,200,300] exponential(x)
        w = bf16[2,200,300] convert(e)
        o = f32[2,200,48] dot(w, v), {BATCH}, lhs_contracting_dims={{2}}, rhs_contracting_dims={{1}}"
    );
    check(&Case::new(&body).filled("lse", |i| 14.0 + (i % 3) as f64), "wgmma");
}

#[test]
fn a_perceptron_with_a_narrow_result() {
    let body = "x = bf16[300,64] parameter(0)
        a = bf16[64,264] parameter(1)
        b = bf16[264,32] parameter(2)
        h = bf16[300,264] dot(x, a), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        zero = bf16[] constant(0)
        zeros = bf16[300,264] broadcast(zero), dimensions={}
        r = bf16[300,264] maximum(h, zeros)
        y = f32[300,32] dot(r, b), lhs_contracting_dims={1}, rhs_contracting_dims={0}";
    check(&Case::new(body).within(&["x", "a", "b"], -2..=2).exact(), "wgmma");
}

#[test]
fn the_nearest_centre_without_the_distances_in_memory() {
    let least = "least {
        a = f32[] parameter(0)  i = s32[] parameter(1)  b = f32[] parameter(2)  j = s32[] parameter(3)
        less = pred[] compare(a, b), direction=LT
        same = pred[] compare(a, b), direction=EQ
        earlier = pred[] compare(i, j), direction=LT
        tie = pred[] and(same, earlier)
        first = pred[] or(less, tie)
        value = f32[] select(first, a, b)
        index = s32[] select(first, i, j)
        ROOT both = (f32[], s32[]) tuple(value, index)
    }";
    let body = "x = bf16[512,32] parameter(0)
        c = bf16[300,32] parameter(1)
        norms = f32[300] parameter(2)
        d = f32[512,300] dot(x, c), lhs_contracting_dims={1}, rhs_contracting_dims={1}
        spread = f32[512,300] broadcast(norms), dimensions={1}
        far = f32[512,300] subtract(spread, d)
        which = s32[512,300] iota(), iota_dimension=1
        infinity = f32[] constant(inf)
        zero = s32[] constant(0)
        both = (f32[512], s32[512]) reduce(far, which, infinity, zero), dimensions={1}, to_apply=least
        nearest = s32[512] get-tuple-element(both), index=1";
    let case = Case::calling(least, body).within(&["x", "c", "norms"], -2..=2).exact();
    let programs = programs(&case);
    case.check_with(&[&programs[0], &programs[1]]);
    assert_eq!(programs.each_ref().map(paths), [["wgmma"], ["mma.sync"]]);
}
