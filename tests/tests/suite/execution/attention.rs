//! A product, a softmax and a second product in one kernel, on Hopper's path and on Ampere's.

mod extremes;
mod gradients;
mod random_gradients;

use hlofuse::{Compilation, run};

use super::case::{Case, as_ampere, crowded, device};
use super::values::Random;

const BATCH: &str = "lhs_batch_dims={0}, rhs_batch_dims={0}";

/// Attention in parts. `S` stands for the dimensions of the scores, `R` for those of a row's values and `O` for the
/// result's; `row` and `key` are positions, and `low` is the score of what is masked.
#[derive(Clone, Copy)]
struct Attention<'a> {
    ty: &'a str,
    /// Batches, rows, keys, depth and columns.
    sizes: [usize; 5],
    low: &'a str,
    /// From `s` to `x`.
    score: &'a str,
    /// From `e`, the exponentials, and `l`, their sums, to the results.
    finish: &'a str,
}

const PLAIN: &str = "x = f32[S] multiply(s, scale)";
const CAUSAL: &str = "scaled = f32[S] multiply(s, scale)
    live = pred[S] compare(row, key), direction=GE
    x = f32[S] select(live, scaled, low)";
const ADDED: &str = "scaled = f32[S] multiply(s, scale)
    live = pred[S] compare(row, key), direction=GE
    none = f32[] constant(0)
    open = f32[S] broadcast(none), dimensions={}
    mask = f32[S] select(live, open, low)
    x = f32[S] add(scaled, mask)";

const NORMALISED_FIRST: &str = "ls = f32[S] broadcast(l), dimensions={0,1}
    p = f32[S] divide(e, ls)
    w = TYPE[S] convert(p)
    o = TYPE[O] dot(w, v), WEIGHING";
const NORMALISED_LAST: &str = "w = TYPE[S] convert(e)
    ls = f32[O] broadcast(l), dimensions={0,1}
    u = f32[O] dot(w, v), WEIGHING
    n = f32[O] divide(u, ls)
    o = TYPE[O] convert(n)";

const USUAL: Attention =
    Attention { ty: "bf16", sizes: [2, 200, 200, 16, 16], low: "-1e30", score: CAUSAL, finish: NORMALISED_FIRST };

impl Attention<'_> {
    fn case(self) -> Case {
        let ([b, m, n, d, c], Self { low, score, finish, .. }) = (self.sizes, self);
        let mut helpers = String::new();
        for (name, text) in [
            ("row", "row = s32[S] iota(), iota_dimension=1".to_owned()),
            ("key", "key = s32[S] iota(), iota_dimension=2".to_owned()),
            (
                "scale",
                "one_scale = f32[] constant(0.25)\nscale = f32[S] broadcast(one_scale), dimensions={}".to_owned(),
            ),
            ("low", format!("one_low = f32[] constant({low})\nlow = f32[S] broadcast(one_low), dimensions={{}}")),
        ] {
            if score.split([' ', ',', '(', ')']).any(|word| word == name) {
                helpers += &format!("{text}\n");
            }
        }
        let text = format!(
            "q = TYPE[{b},{m},{d}] parameter(0)
            k = TYPE[{b},{n},{d}] parameter(1)
            v = TYPE[{b},{n},{c}] parameter(2)
            s = f32[S] dot(q, k), {BATCH}, lhs_contracting_dims={{2}}, rhs_contracting_dims={{2}}
            {helpers}{score}
            nothing = f32[] constant(-inf)
            zero = f32[] constant(0)
            m = f32[R] reduce(x, nothing), dimensions={{2}}, to_apply=maximum_f32
            ms = f32[S] broadcast(m), dimensions={{0,1}}
            shifted = f32[S] subtract(x, ms)
            e = f32[S] exponential(shifted)
            l = f32[R] reduce(e, zero), dimensions={{2}}, to_apply=add_f32
            {finish}"
        );
        let text = text.replace("[S]", &format!("[{b},{m},{n}]")).replace("[R]", &format!("[{b},{m}]"));
        let text = text.replace("[O]", &format!("[{b},{m},{c}]")).replace("TYPE", self.ty);
        Case::new(
            &text.replace("WEIGHING", &format!("{BATCH}, lhs_contracting_dims={{2}}, rhs_contracting_dims={{1}}")),
        )
    }
}

/// How each kernel multiplies, if it does.
fn paths(compilation: &Compilation) -> Vec<&str> {
    compilation.kernels().iter().map(|kernel| kernel.schedule.split_once(", by ").map_or("", |it| it.1)).collect()
}

/// The programs for Hopper, where two SMs give a block several tiles, and for Ampere.
fn programs(case: &Case) -> [Compilation; 2] {
    [case.compile_for(&case.module, &crowded(device().description(), 2)), case.compile_for_ampere()]
}

/// The programs for devices that few queries cannot fill. Each must be an attention, and a kernel that adds its chunks.
#[track_caller]
fn divided(case: &Case) -> [Compilation; 2] {
    let hopper = device().description().clone();
    [("mma.sync", as_ampere(&hopper)), ("wgmma", hopper)].map(|(path, device)| {
        let program = case.compile_for(&case.module, &crowded(&device, 10));
        assert_eq!(paths(&program), [path, ""]);
        program
    })
}

/// Checks both programs, and that each is one kernel.
#[track_caller]
fn check(case: &Case, on_hopper: &str) {
    let programs = programs(case);
    case.check_with(&[&programs[0], &programs[1]]);
    assert_eq!([paths(&programs[0]), paths(&programs[1])], [[on_hopper], ["mma.sync"]], "{}", case.module);
}

#[test]
fn ragged_sizes_and_each_format() {
    for (ty, sizes, score, on_hopper) in [
        ("bf16", [3, 300, 300, 32, 32], CAUSAL, "wgmma"),
        ("bf16", [1, 130, 260, 128, 128], PLAIN, "wgmma"),
        ("f16", [2, 70, 333, 80, 24], PLAIN, "wgmma"),
        ("bf16", [2, 4, 300, 64, 256], PLAIN, "wgmma"),
        ("bf16", [2, 50, 77, 21, 13], CAUSAL, "mma.sync"),
        ("f32", [2, 90, 90, 32, 40], CAUSAL, "mma.sync"),
        ("bf16", [2, 9, 64, 8, 8], CAUSAL, "mma.sync"),
        ("bf16", [2, 200, 256, 8, 8], CAUSAL, "wgmma"),
    ] {
        check(&Attention { ty, sizes, score, ..USUAL }.case(), on_hopper);
    }
}

#[test]
fn normalising_afterwards_and_keeping_the_log_of_the_sum() {
    check(&Attention { finish: NORMALISED_LAST, ..USUAL }.case(), "wgmma");
    let finish = &format!("log = f32[R] log(l)\nlse = f32[R] add(log, m)\n{NORMALISED_FIRST}");
    check(&Attention { finish, sizes: [2, 141, 141, 32, 32], ..USUAL }.case(), "wgmma");
}

#[test]
fn capped_scores_with_slopes() {
    let score = "slopes = f32[2] parameter(3)
        slope = f32[S] broadcast(slopes), dimensions={0}
        scaled = f32[S] multiply(s, scale)
        capped = f32[S] tanh(scaled)
        distance = s32[S] subtract(key, row)
        far = f32[S] convert(distance)
        bias = f32[S] multiply(far, slope)
        biased = f32[S] add(capped, bias)
        dead = pred[S] compare(key, row), direction=GT
        x = f32[S] select(dead, low, biased)";
    check(&Attention { score, ..USUAL }.case(), "wgmma");
}

/// Without live keys a row is the mean of all values, or NaN if the mask is infinite.
#[test]
fn a_window_that_moves_at_run_time() {
    let score = "offset = s32[] parameter(3)
        offsets = s32[S] broadcast(offset), dimensions={}
        last = s32[S] add(row, offsets)
        seen = pred[S] compare(key, last), direction=LE
        age = s32[S] subtract(last, key)
        width = s32[] constant(40)
        widths = s32[S] broadcast(width), dimensions={}
        recent = pred[S] compare(age, widths), direction=LT
        live = pred[S] and(seen, recent)
        x = f32[S] select(live, s, low)";
    for low in ["-1e30", "-inf"] {
        let mut case = Attention { score, low, sizes: [1, 150, 400, 16, 16], ..USUAL }.case();
        let programs = programs(&case);
        for offset in [0, 170, -70, 330, 1000, i32::MAX - 100, i32::MIN] {
            case = case.filled("offset", |_| offset.into());
            case.check_with(&[&programs[0], &programs[1]]);
        }
    }
}

#[test]
fn padding_can_mask_whole_rows() {
    let score = "kept = pred[2,200] parameter(3)
        present = pred[S] broadcast(kept), dimensions={0,2}
        seen = pred[S] compare(row, key), direction=GE
        live = pred[S] and(seen, present)
        scaled = f32[S] multiply(s, scale)
        x = f32[S] select(live, scaled, low)";
    for low in ["-1e30", "-3.4028235e38", "-inf"] {
        check(&Attention { score, low, ..USUAL }.case().filled("kept", |at| f64::from(at % 200 >= 140)), "wgmma");
    }
}

#[test]
fn a_bias_with_infinities_and_nans() {
    let score = "bias = f32[200,200] parameter(3)
        biases = f32[S] broadcast(bias), dimensions={1,2}
        biased = f32[S] add(s, biases)
        live = pred[S] compare(row, key), direction=GE
        x = f32[S] select(live, biased, low)";
    let mut random = Random::new(1);
    let case = Attention { score, ..USUAL }.case().filled("bias", |at| match (at / 200, at % 200) {
        (3, _) | (170, ..150) => f64::NEG_INFINITY,
        (5, 2) | (7, 100) | (190, 180) => f64::NAN,
        (9, 4) | (180, 3) => f64::INFINITY,
        (11, 6) | (160, 140) => 1e35,
        _ => random.within(-3..=3) as f64,
    });
    check(&case, "wgmma");
}

#[test]
fn dropout_scales_only_the_weights() {
    let finish = "keep = pred[S] parameter(3)
        ls = f32[S] broadcast(l), dimensions={0,1}
        p = f32[S] divide(e, ls)
        zeros = f32[S] broadcast(zero), dimensions={}
        kept = f32[S] select(keep, p, zeros)
        w = TYPE[S] convert(kept)
        o = TYPE[O] dot(w, v), WEIGHING";
    check(&Attention { finish, ..USUAL }.case(), "wgmma");
}

/// Without the repair, the NaN that a masked value would spread shows whether its tile was visited.
#[test]
fn masked_tiles_are_skipped() {
    let counting = Vec::from_iter((3..263).map(|row| row.to_string())).join(", ");
    let from_constant = &format!(
        "counting = s32[260] constant({{{counting}}})
        last = s32[S] broadcast(counting), dimensions={{1}}
        live = pred[S] compare(last, key), direction=GE
        x = f32[S] select(live, s, low)"
    );
    let from_ones = "seen = pred[S] compare(row, key), direction=GE
        one = f32[] constant(1)
        none = f32[] constant(0)
        ones = f32[S] broadcast(one), dimensions={}
        zeros = f32[S] broadcast(none), dimensions={}
        triangle = f32[S] select(seen, ones, zeros)
        dead = pred[S] compare(triangle, zeros), direction=EQ
        x = f32[S] select(dead, low, s)";
    let as_flax_has_it = "seen = pred[S] compare(row, key), direction=GE
        triangle = f32[S] convert(seen)
        none = f32[] constant(0)
        zeros = f32[S] broadcast(none), dimensions={}
        live = pred[S] compare(triangle, zeros), direction=NE
        x = f32[S] select(live, s, low)";
    let case = |score| Attention { score, sizes: [1, 260, 260, 16, 16], ..USUAL }.case();
    let spoilt = |case: Case| case.filled("v", |at| if at / 16 == 259 { f64::NAN } else { 1.0 });
    for score in [CAUSAL, ADDED, from_constant, from_ones, as_flax_has_it] {
        let case = case(score);
        let program = case.compile_for_ampere();
        case.check_with(&[&program]);
        let case = spoilt(case);
        case.check_with(&[&program]);
        let mut online = program.program().clone();
        online.thunks.retain(|thunk| !thunk.name.ends_with(".repair"));
        let results = run::execute(&device(), &online, &case.arguments).unwrap();
        assert!((results[0].get_f64(0) - 1.0).abs() < 0.01, "{score}");
    }
}

/// Packed operands, heads between rows and depth, grouped queries, a 16-bit softmax, and the values on the left.
#[test]
fn other_orders_of_dimensions() {
    let case = Case::new(
        "q = bf16[150,2,3,32] parameter(0)
        packed = bf16[150,2,2,32] parameter(1)
        k4 = bf16[150,1,2,32] slice(packed), slice={[0:150], [0:1], [0:2], [0:32]}
        v4 = bf16[150,1,2,32] slice(packed), slice={[0:150], [1:2], [0:2], [0:32]}
        k = bf16[150,2,32] reshape(k4)
        v = bf16[150,2,32] reshape(v4)
        s = bf16[2,150,150,3] dot(k, q), lhs_batch_dims={1}, rhs_batch_dims={1}, lhs_contracting_dims={2}, rhs_contracting_dims={3}
        scale = bf16[] constant(0.125)
        scales = bf16[2,150,150,3] broadcast(scale), dimensions={}
        scaled = bf16[2,150,150,3] multiply(s, scales)
        x = bf16[2,3,150,150] transpose(scaled), dimensions={0,3,2,1}
        nothing = bf16[] constant(-inf)
        m = bf16[2,3,150] reduce(x, nothing), dimensions={3}, to_apply=maximum_bf16
        ms = bf16[2,3,150,150] broadcast(m), dimensions={0,1,2}
        shifted = bf16[2,3,150,150] subtract(x, ms)
        e = bf16[2,3,150,150] exponential(shifted)
        wide = f32[2,3,150,150] convert(e)
        zero = f32[] constant(0)
        sum = f32[2,3,150] reduce(wide, zero), dimensions={3}, to_apply=add_f32
        l = bf16[2,3,150] convert(sum)
        ls = bf16[2,3,150,150] broadcast(l), dimensions={0,1,2}
        p = bf16[2,3,150,150] divide(e, ls)
        u = bf16[2,32,3,150] dot(v, p), lhs_batch_dims={1}, rhs_batch_dims={0}, lhs_contracting_dims={0}, rhs_contracting_dims={3}
        o = bf16[150,2,3,32] transpose(u), dimensions={3,0,2,1}",
    );
    check(&case, "wgmma");
}

/// As JAX has it after simplification: the maximum is taken before the scores are transposed.
#[test]
fn keys_are_divided_behind_a_transpose() {
    let case = Case::new(
        "q = bf16[2,3,16] parameter(0)
        k = bf16[2,1280,16] parameter(1)
        v = bf16[2,1280,16] parameter(2)
        s = f32[2,3,1280] dot(q, k), lhs_batch_dims={0}, rhs_batch_dims={0}, lhs_contracting_dims={2}, rhs_contracting_dims={2}
        nothing = f32[] constant(-inf)
        m = f32[2,3] reduce(s, nothing), dimensions={2}, to_apply=maximum_f32
        x = f32[1280,2,3] transpose(s), dimensions={2,0,1}
        ms = f32[1280,2,3] broadcast(m), dimensions={1,2}
        shifted = f32[1280,2,3] subtract(x, ms)
        e = f32[1280,2,3] exponential(shifted)
        zero = f32[] constant(0)
        l = f32[2,3] reduce(e, zero), dimensions={0}, to_apply=add_f32
        ls = f32[1280,2,3] broadcast(l), dimensions={1,2}
        p = f32[1280,2,3] divide(e, ls)
        w = bf16[1280,2,3] convert(p)
        o = bf16[2,16,3] dot(v, w), lhs_batch_dims={0}, rhs_batch_dims={1}, lhs_contracting_dims={1}, rhs_contracting_dims={0}",
    );
    case.check_with(&divided(&case).each_ref());
}

#[test]
fn few_queries_divide_their_keys() {
    let score = "length = s32[] parameter(3)
        lengths = s32[S] broadcast(length), dimensions={}
        live = pred[S] compare(key, lengths), direction=LT
        scaled = f32[S] multiply(s, scale)
        x = f32[S] select(live, scaled, low)";
    for (low, finish) in [("-1e30", NORMALISED_FIRST), ("-inf", NORMALISED_LAST)] {
        let mut case = Attention { score, low, finish, sizes: [2, 4, 1500, 32, 32], ..USUAL }.case();
        let programs = divided(&case);
        for length in [1500.0, 420.0, 0.0] {
            case = case.filled("length", |_| length);
            case.check_with(&[&programs[0], &programs[1]]);
        }
    }
}

#[test]
fn weights_that_are_results_go_to_memory() {
    let finish = &format!("{NORMALISED_FIRST}\nsaved = f32[S] negate(p)");
    let case = Attention { finish, sizes: [1, 130, 130, 32, 32], ..USUAL }.case();
    let program = case.compile_as_if_large(2);
    case.check_with(&[&program]);
    assert!(program.kernels().len() > 1);
}

#[test]
fn the_report_says_why_scores_go_to_memory_of_their_own_dot_alone() {
    let branch = "square { a = bf16[64,64] parameter(0)
        ROOT s = bf16[64,64] dot(a, a), lhs_contracting_dims={1}, rhs_contracting_dims={0} }
        keep { ROOT a = bf16[64,64] parameter(0) }";
    let body = "q = bf16[256,64] parameter(0)
        k = bf16[256,64] parameter(1)
        s = f32[256,256] dot(q, k), lhs_contracting_dims={1}, rhs_contracting_dims={1}
        lowest = f32[] constant(-inf)
        m = f32[256] reduce(s, lowest), dimensions={1}, to_apply=maximum_f32
        ms = f32[256,256] broadcast(m), dimensions={0}
        shifted = f32[256,256] subtract(s, ms)
        e = f32[256,256] exponential(shifted)
        w = bf16[256,256] convert(e)
        o = bf16[256,64] dot(w, k), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        shown = bf16[256,256] opt-barrier(w)
        a = bf16[64,64] parameter(2)
        which = pred[] parameter(3)
        other = bf16[64,64] conditional(which, a, a), true_computation=square, false_computation=keep";
    let compilation = Case::calling(branch, body).compile();
    let reasons = Vec::from_iter(compilation.kernels().iter().map(|kernel| &kernel.reason));
    assert_eq!(reasons.iter().filter(|it| it.contains("scores go to memory")).count(), 1, "{reasons:#?}");
}
