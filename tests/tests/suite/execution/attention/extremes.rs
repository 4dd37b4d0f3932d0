//! Attention where the premises of online softmax and of skipping tiles fail, and where they must not be thought to.

use hlofuse::{Compilation, run};
use hlofuse_hlo_ir::eval::Tolerance;
use hlofuse_stream_executor::Platform;
use hlofuse_stream_executor::program::{BufferSlice, Code, CudaModule, Thunk, ThunkKind};
use hlofuse_triton_emitter::lowering::link_host;
use hlofuse_triton_emitter::{KernelOptions, Numerics, TiledFusion, load_dialects, triton_wrapper};

use super::super::case::{Case, device};
use super::super::judge::Expect;
use super::{ADDED, Attention, CAUSAL, NORMALISED_FIRST, NORMALISED_LAST, PLAIN, USUAL, divided, programs};

const NAN: f64 = f64::NAN;
const INFINITY: f64 = f64::INFINITY;

/// Types and sizes for `wgmma`, for whole tiles, and for `mma.sync` alone.
const FORMS: [(&str, [usize; 5]); 3] =
    [("bf16", [2, 150, 150, 16, 16]), ("f16", [1, 256, 512, 16, 8]), ("f32", [3, 90, 140, 12, 20])];

const BEFORE: &str = "scaled = f32[S] multiply(s, scale)
    live = pred[S] compare(row, key), direction=GT
    x = f32[S] select(live, scaled, low)";

const WINDOW: &str = "offset = s32[] parameter(3)
    offsets = s32[S] broadcast(offset), dimensions={}
    last = s32[S] add(row, offsets)
    seen = pred[S] compare(key, last), direction=LE
    age = s32[S] subtract(last, key)
    width = s32[] constant(20)
    widths = s32[S] broadcast(width), dimensions={}
    recent = pred[S] compare(age, widths), direction=LT
    live = pred[S] and(seen, recent)
    x = f32[S] select(live, s, low)";

const PREFIX: &str = "length = s32[] parameter(3)
    lengths = s32[S] broadcast(length), dimensions={}
    live = pred[S] compare(key, lengths), direction=LT
    scaled = f32[S] multiply(s, scale)
    x = f32[S] select(live, scaled, low)";

/// Makes the weights `w` of `p`, the quotients, by these instructions from `p` to `kept`.
fn after_softmax(steps: &str) -> String {
    format!(
        "ls = f32[S] broadcast(l), dimensions={{0,1}}
        p = f32[S] divide(e, ls)
        {steps}
        w = TYPE[S] convert(kept)
        o = TYPE[O] dot(w, v), WEIGHING"
    )
}

fn selecting(predicate: &str) -> String {
    after_softmax(&format!(
        "zeros = f32[S] broadcast(zero), dimensions={{}}\nkept = f32[S] select({predicate}, p, zeros)"
    ))
}

/// A case that is compiled once, and run on several arguments.
struct Compiled {
    case: Case,
    programs: [Compilation; 2],
}

impl Compiled {
    #[track_caller]
    fn new(attention: Attention) -> Self {
        let case = attention.case();
        let programs = programs(&case);
        assert!(programs.iter().all(|it| it.kernels().iter().any(|it| it.schedule.contains("repair"))));
        Self { case, programs }
    }

    fn divided(attention: Attention) -> Self {
        let case = attention.case();
        Self { programs: divided(&case), case }
    }

    /// Checks both programs on the arguments that `change` makes of the usual ones.
    #[track_caller]
    fn check(self, change: impl FnOnce(Case) -> Case) -> Self {
        let usual = self.case.arguments.clone();
        let mut case = change(self.case);
        case.check_with(&self.programs.each_ref());
        case.arguments = usual;
        Self { case, ..self }
    }

    /// Checks them with one element of a parameter replaced.
    #[track_caller]
    fn check_spoilt(self, parameter: &str, at: usize, value: f64) -> Self {
        self.check(|case| case.filled(parameter, |i| if i == at { value } else { (i * 7 % 5) as f64 - 1.5 }))
    }

    fn with(self, parameter: &str, value: impl FnMut(usize) -> f64) -> Self {
        Self { case: self.case.filled(parameter, value), ..self }
    }

    /// For each program, whether its online kernel finds a row to be unsound. The statuses are copied over its result.
    fn repairs(&self) -> [bool; 2] {
        self.programs.each_ref().map(|compilation| {
            let mut program = compilation.program().clone();
            let Some(Thunk { kind: ThunkKind::Launch(repair), .. }) = program.thunks.last() else { unreachable!() };
            let source = repair.arguments.last().unwrap().slice();
            let destination = BufferSlice { size: source.size, ..program.signature.results[0].slice };
            program.thunks.push(Thunk::new("statuses", ThunkKind::Copy { source, destination }));
            let results = run::execute(&device(), &program, &self.case.arguments).unwrap();
            results[0].bytes()[..source.size as usize].contains(&2)
        })
    }
}

macro_rules! faults {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            let case = Case::module(include_str!(concat!("../../../../modules/faults/", stringify!($name), ".hlo")));
            case.check_with(&[&case.compile()]);
        }
    )*};
}

faults! { attention_large_values attention_masked_nan attention_masked_row attention_scores_below_mask attention_where }

#[test]
fn values_that_are_not_finite_reach_the_rows_that_mask_them() {
    for ((ty, sizes), low) in FORMS.into_iter().zip(["-1e30", "-inf", "-1e9"]) {
        let [batches, _, keys, _, columns] = sizes;
        let last = batches * keys * columns - 1;
        Compiled::new(Attention { ty, sizes, low, ..USUAL })
            .check_spoilt("v", last, NAN)
            .check_spoilt("v", (keys - 3) * columns, -INFINITY)
            .check_spoilt("v", 70 * columns + 1, INFINITY);
    }
}

#[test]
fn values_that_no_tile_visits_still_count() {
    for (score, parameter, values) in [(WINDOW, "offset", [0.0, 300.0]), (PREFIX, "length", [0.0, 100.0])] {
        let mut compiled = Compiled::new(Attention { score, low: "-inf", sizes: [2, 130, 600, 16, 16], ..USUAL });
        for value in values {
            compiled = compiled.with(parameter, |_| value);
            assert_eq!(compiled.repairs(), [false; 2]);
            compiled = compiled.check_spoilt("v", 3, INFINITY).check_spoilt("v", 1199 * 16, NAN);
        }
    }
    // Each row has one key, far from that of the next.
    let score = "step = s32[] constant(8)
        steps = s32[S] broadcast(step), dimensions={}
        own = s32[S] multiply(row, steps)
        from = pred[S] compare(key, own), direction=GE
        until = pred[S] compare(key, own), direction=LE
        live = pred[S] and(from, until)
        x = f32[S] select(live, s, low)";
    Compiled::new(Attention { score, sizes: [1, 130, 1040, 16, 16], ..USUAL }).check_spoilt("v", 1020 * 16, NAN);
}

#[test]
fn scores_at_and_below_a_finite_mask() {
    for (ty, sizes) in FORMS {
        let mut compiled = Compiled::new(Attention { ty, sizes, low: "-1073741824", ..USUAL });
        assert_eq!(compiled.repairs(), [false; 2]);
        let depth = sizes[3];
        compiled = compiled.with("q", |i| if i % depth < 8 { 32768.0 } else { 0.0 });
        for key in [-16384.0, -32768.0] {
            compiled = compiled.with("k", |_| key).check(|case| case);
            assert_eq!(compiled.repairs(), [true; 2]);
        }
        compiled.with("q", |_| 1.0).check_spoilt("k", 0, -INFINITY);
    }
}

/// A key is not hidden by a mask that is added to its score.
#[test]
fn an_added_mask_lets_extreme_scores_through() {
    for ((ty, sizes), low) in FORMS.into_iter().zip(["-1e30", "-inf", "-1073741824"]) {
        let last_key = (sizes[2] - 1) * sizes[3];
        Compiled::new(Attention { ty, sizes, low, score: ADDED, ..USUAL })
            .check(|case| case)
            .check_spoilt("k", last_key, NAN)
            .check_spoilt("k", last_key, -INFINITY);
    }
    // Only the first row's score for the last key is large.
    let compiled = Compiled::new(Attention { low: "-1073741824", score: ADDED, ..USUAL });
    let only = |at: usize, size: f64| move |i: usize| if i == at { size } else { 0.0 };
    for [query, key] in [[2f64.powi(30), 16.0], [16.0, 2f64.powi(30)]] {
        let case = Attention { low: "-1073741824", score: ADDED, ..USUAL }.case();
        case.filled("q", only(0, query)).filled("k", only(199 * 16, key)).check_with(&compiled.programs.each_ref());
    }
}

#[test]
fn a_bias_or_a_factor_that_is_loaded_may_spoil_a_masked_key() {
    let loaded = "extra = f32[200,200] parameter(3)\nextras = f32[S] broadcast(extra), dimensions={1,2}";
    let score = &format!("{}\n{loaded}\nx = f32[S] add(masked, extras)", CAUSAL.replace("x = ", "masked = "));
    Compiled::new(Attention { score, ..USUAL }).check_spoilt("extra", 199, NAN).check_spoilt("extra", 399, 2e30);
    let finish = &after_softmax(&format!("{loaded}\nkept = f32[S] multiply(p, extras)"));
    Compiled::new(Attention { finish, ..USUAL }).check_spoilt("extra", 199, INFINITY);
}

#[test]
fn rows_without_keys_need_no_repair() {
    let masked_again = &selecting("live");
    for (ty, sizes) in FORMS {
        for (low, finish) in [("-inf", masked_again.as_str()), ("-inf", NORMALISED_FIRST), ("-1e30", masked_again)] {
            let compiled = Compiled::new(Attention { ty, sizes, low, score: BEFORE, finish }).check(|case| case);
            assert_eq!(compiled.repairs(), [false; 2]);
            // The second row's only score is minus infinity, and its weight is NaN.
            compiled.with("q", |_| 1.0).check_spoilt("k", 0, -INFINITY);
        }
    }
}

#[test]
fn selections_let_through_the_nans_of_the_keys_that_they_keep() {
    let finish = &format!("keep = pred[S] parameter(3)\n{}", selecting("keep"));
    let mut compiled = Compiled::new(Attention { low: "-inf", score: BEFORE, finish, ..USUAL });
    for kept in [0, 199, 200] {
        compiled = compiled.with("keep", |i| f64::from(i % 200 == kept)).check(|case| case);
    }
    // The selection comes before the division, and 0 / 0 is NaN.
    let finish = "zeros = f32[S] broadcast(zero), dimensions={}
        kept = f32[S] select(live, e, zeros)
        ls = f32[S] broadcast(l), dimensions={0,1}
        p = f32[S] divide(kept, ls)
        w = TYPE[S] convert(p)
        o = TYPE[O] dot(w, v), WEIGHING";
    Compiled::new(Attention { low: "-inf", score: BEFORE, finish, ..USUAL }).check(|case| case);
    // A row with an infinite score is NaN but where it is dropped.
    let finish = &selecting("live");
    Compiled::new(Attention { finish, ..USUAL }).with("q", |_| 1.0).check_spoilt("k", 150 * 16, INFINITY);
}

#[test]
fn large_values_have_a_finite_mean() {
    for (ty, sizes) in [FORMS[0], FORMS[2]] {
        for score in [PLAIN, CAUSAL] {
            let compiled = Compiled::new(Attention { ty, sizes, score, ..USUAL });
            compiled.check(|case| case.filled("v", |i| 1e38 * (i % 3) as f64));
        }
    }
    // Here it is the module that overflows.
    Compiled::new(Attention { finish: NORMALISED_LAST, score: PLAIN, ..USUAL })
        .check(|case| case.filled("q", |_| 0.0).filled("v", |_| 1e38));
}

/// The first or the last key has a subnormal weight, and the only value that is not 0.
#[test]
fn tiny_weights_of_huge_values_count() {
    let mut compiled = Compiled::new(Attention { score: PLAIN, sizes: [1, 70, 300, 16, 16], ..USUAL });
    compiled = compiled.with("q", |i| f64::from(i % 16 == 0));
    for (tiny, greatest) in [(0, 299), (299, 0)] {
        let key = |i: usize| match i / 16 {
            key if key == tiny => -350.0,
            key if key == greatest => 0.0,
            _ => -4000.0,
        };
        compiled = compiled.check(|case| case.filled("k", key).filled("v", |i| f64::from(i / 16 == tiny) * 1e30));
    }
    // In `f16` such a weight is 0, which makes NaN of an infinity.
    Compiled::new(Attention { ty: "f16", score: PLAIN, sizes: [1, 70, 300, 16, 16], ..USUAL })
        .with("q", |i| f64::from(i % 16 == 0))
        .with("k", |i| if i < 16 { -56.0 } else { 0.0 })
        .check_spoilt("v", 0, INFINITY);
}

#[test]
fn deferred_factors_may_be_anything() {
    let finish = &after_softmax(
        "gain = f32[R] parameter(3)
        one = f32[R] divide(l, l)
        late = f32[R] multiply(gain, one)
        gains = f32[S] broadcast(late), dimensions={0,1}
        kept = f32[S] multiply(p, gains)",
    );
    for (ty, sizes) in FORMS {
        let mut compiled = Compiled::new(Attention { ty, sizes, finish, ..USUAL });
        for gain in [0.0, INFINITY, NAN] {
            compiled = compiled.check_spoilt("gain", 40, gain);
        }
    }
    // The weights overflow in `f16`, though the results would not.
    Compiled::new(Attention { ty: "f16", finish, ..USUAL }).with("v", |_| 0.001).check_spoilt("gain", 0, 1e6);
}

#[test]
fn a_shift_that_is_not_the_maximum() {
    let finish = "move = f32[R] parameter(3)
        other = f32[R] add(m, move)
        others = f32[S] broadcast(other), dimensions={0,1}
        gap = f32[S] subtract(x, others)
        power = f32[S] exponential(gap)
        w = TYPE[S] convert(power)
        o = TYPE[O] dot(w, v), WEIGHING";
    let mut compiled = Compiled::new(Attention { finish, ..USUAL });
    for shift in [200.0, -200.0, -2e30, INFINITY, NAN] {
        compiled = compiled.check_spoilt("move", 7, shift);
    }
}

#[test]
fn the_greatest_of_large_scores_has_the_weight_1() {
    for scale in ["0.3", "3.3"] {
        let score = &format!(
            "factor = f32[] constant({scale})
            factors = f32[S] broadcast(factor), dimensions={{}}
            x = f32[S] multiply(s, factors)"
        );
        let large =
            |case: Case| case.filled("q", |i| (i % 5 + 1) as f64 * 1e6).filled("k", |i| (i / 16) as f64 * 1024.0);
        // The infinity has the repair compute the other columns.
        Compiled::new(Attention { score, ..USUAL })
            .check(large)
            .check(|case| large(case).filled("v", |i| if i == 0 { INFINITY } else { (i % 7) as f64 }));
    }
}

#[test]
fn divided_keys_with_extreme_values() {
    for (ty, low) in [("bf16", "-inf"), ("bf16", "-1073741824"), ("f16", "-1e30")] {
        let attention = Attention { ty, low, score: PREFIX, sizes: [2, 4, 1500, 32, 32], ..USUAL };
        let huge = if ty == "f16" { 6e4 } else { 1e38 };
        Compiled::divided(attention)
            .with("length", |_| 420.0)
            .check(|case| case.filled("v", |_| huge))
            .check_spoilt("v", 1499 * 32, NAN)
            .check_spoilt("v", 900 * 32, INFINITY)
            .check_spoilt("v", 0, INFINITY)
            .check_spoilt("k", 0, INFINITY)
            .check(|case| case.filled("q", |_| 32768.0).filled("k", |_| -32768.0));
    }
}

/// The repair reads the queries after the online kernel has stored results of their shape.
#[test]
fn a_result_does_not_take_the_place_of_an_input() {
    let finish = &format!("{NORMALISED_FIRST}\nresidual = TYPE[O] parameter(3)\nsum = TYPE[O] add(o, residual)");
    let mut case = Attention { finish, ..USUAL }.case().filled("v", |_| 1e38);
    let alias = "HloModule test, input_output_alias={ {0}: (3, {}, may-alias) }";
    let text = case.module.to_string();
    case.module = format!("{alias}\n{}", text.split_once('\n').unwrap().1).parse().unwrap();
    case.check_with(&programs(&case).each_ref());
}

/// A user of the emitter who launches one kernel with the fusion's own arguments gets all of the result.
#[test]
fn the_whole_kernel_needs_no_other() {
    let case = USUAL.case().filled("v", |i| if i == 199 * 16 { NAN } else { 1e38 / (1 + i % 3) as f64 });
    let (device, compilation) = (device(), case.compile());
    let fused = compilation.fused();
    let body = fused.entry().iter().find_map(|(_, it)| it.op.called_computations().first().copied()).unwrap();
    let fusion = TiledFusion::new(fused, body, None, device.description(), Numerics::default()).unwrap();
    let kernel = triton_wrapper(&load_dialects(), "whole", &fusion, &KernelOptions::default()).unwrap();

    let mut program = compilation.program().clone();
    let [Thunk { kind: ThunkKind::Launch(online), .. }, _] = &program.thunks[..] else { panic!("it is no stream") };
    let arguments = online.arguments.split_last().unwrap().1.to_vec();
    program.thunks = vec![Thunk::launch("whole", online.kernel, fusion.blocks(), arguments)];
    program.kernels = vec![kernel.launch_settings()];
    program.code = match device.description().platform {
        Platform::Host(_) => Code::Host(link_host(&[kernel.host_object().unwrap()]).unwrap()),
        _ => Code::Cuda(vec![CudaModule::new(kernel.ptx().unwrap())]),
    };
    let got = run::execute(&device, &program, &case.arguments).unwrap();
    let want = run::evaluate(&case.module, &case.arguments).unwrap();
    Expect::Close(Tolerance::for_module(&case.module)).judge(&got[0], &want[0], &[]).unwrap();
}
