//! Products that are multiplied a tile at a time, on Hopper's path and on Ampere's.
//!
//! Factors are small whole numbers, so every format holds them and every sum is exact.

use std::ops::Range;

use hlofuse::Compilation;
use hlofuse_hlo_ir::ElementType::*;
use hlofuse_hlo_ir::eval::Tolerance;
use hlofuse_stream_executor::DeviceDescription;

use super::case::{Case, bound_by_arithmetic, device};
use super::fused::config;
use super::judge::Expect;
use super::values::Random;

const MATRIX: &str = "lhs_contracting_dims={1}, rhs_contracting_dims={0}";

/// The way in which each product kernel multiplies.
pub(super) fn paths(compilation: &Compilation) -> Vec<&str> {
    compilation.kernels().iter().filter_map(|kernel| Some(kernel.schedule.split_once(", by ")?.1)).collect()
}

/// Checks both generations' programs, and returns them. The device is made to look slow, so that small products count.
pub(super) fn check(case: &Case) -> [Compilation; 2] {
    let programs = [case.compile_as_if_large(2), case.compile_for_ampere()];
    case.check_with(&[&programs[0], &programs[1]]);
    programs
}

pub(super) fn whole_numbers(body: &str, parameters: &[&str]) -> Case {
    Case::new(body).within(parameters, -2..=2).expect(Expect::Ulps(0))
}

/// A batched product in a fusion with tiles of its own.
fn random_product(random: &mut Random) -> Case {
    let (operand, result, precision) = random.pick(&[
        (BF16, BF16, ""),
        (BF16, F32, ""),
        (F16, F32, ""),
        (F32, F32, ""),
        (F32, F32, ", operand_precision={highest,highest}"),
        (F64, F64, ""),
        (S8, S32, ""),
        (F8E4M3FN, F32, ""),
        (F8E5M2, BF16, ""),
    ]);
    let step = random.pick(&[1, 16, 16]);
    let [m, n, k] = [150, 100, 200].map(|most: i64| step * random.within((32 / step).max(1)..=most / step));
    let batch = random.pick(&[1, 1, 2]);
    let [left, right, out] = [(); 3].map(|()| random.pick(&["2,1,0", "2,1,0", "1,2,0", "1,2,0", "2,0,1"]));
    let (x, y) = (format!("{operand}[{batch},{m},{k}]{{{left}}}"), format!("{operand}[{batch},{k},{n}]{{{right}}}"));
    let z = format!("{result}[{batch},{m},{n}]{{{out}}}");
    let parameters = format!("x = {x} parameter(0)\ny = {y} parameter(1)");
    let dims = "lhs_batch_dims={0}, rhs_batch_dims={0}, lhs_contracting_dims={2}, rhs_contracting_dims={1}";
    let fused = format!("product {{\n{parameters}\nROOT z = {z} dot(x, y), {dims}{precision}\n}}\n");
    let (rows, columns, warps) =
        random.pick(&[(16, 16, 1), (32, 64, 2), (64, 32, 4), (64, 64, 4), (128, 64, 4), (128, 64, 8)]);
    let tiles = config(&[vec![1, rows, columns]], warps);
    let body = format!("{parameters}\nz = {z} fusion(x, y), kind=kCustom, calls=product, {tiles}");
    Case::calling(&fused, &body).within(&["x", "y"], -2..=2).expect(Expect::Ulps(0))
}

fn check_seeds(seeds: Range<u64>) {
    let mut seen = Vec::new();
    for seed in seeds {
        println!("seed {seed}");
        for program in check(&random_product(&mut Random::new(seed))) {
            assert_eq!(program.warnings(), []);
            seen.extend(paths(&program).into_iter().map(str::to_owned));
        }
    }
    assert!(["wgmma", "mma.sync"].iter().all(|path| seen.iter().any(|found| found == path)), "only {seen:?}");
}

#[test]
fn first_random_products() {
    check_seeds(0..24);
}

#[test]
fn further_random_products() {
    check_seeds(24..48);
}

#[test]
fn an_epilogue_with_broadcasts_and_two_results_is_in_the_kernel() {
    let body = format!(
        "x = bf16[250,200] parameter(0)
        y = bf16[200,248] parameter(1)
        bias = f32[248] parameter(2)
        gain = f32[250] parameter(3)
        residual = f32[250,248] parameter(4)
        z = f32[250,248] dot(x, y), {MATRIX}
        biases = f32[250,248] broadcast(bias), dimensions={{1}}
        gains = f32[250,248] broadcast(gain), dimensions={{0}}
        shifted = f32[250,248] add(z, biases)
        scaled = f32[250,248] multiply(shifted, gains)
        narrow = bf16[250,248] convert(scaled)
        wide = f32[250,248] maximum(shifted, residual)"
    );
    let case = whole_numbers(&body, &["x", "y", "bias", "gain", "residual"]);
    let [hopper, ampere] = check(&case);
    assert_eq!((hopper.kernels().len(), ampere.kernels().len()), (1, 1));
    for warps in [4, 8] {
        let tiles = format!("{}, calls=", config(&[vec![128, 64], vec![128, 64]], warps));
        let tiled = case.compile_instead(&hopper.fused().to_string().replace("calls=", &tiles));
        assert_eq!(paths(&tiled), ["wgmma"]);
        case.check_with(&[&tiled]);
    }
}

/// Its tile has several rounds along both sides and overhangs both, and its two results have pieces of different widths.
#[test]
fn a_long_epilogue_is_a_loop_over_the_pieces_of_its_tile() {
    let step = |n: usize| {
        format!("a{n} = f32[250,248] add(s{n}, biases)  m{n} = f32[250,248] maximum(a{n}, widened)\n")
            + &format!("s{} = f32[250,248] subtract(m{n}, gains)\n", n + 1)
    };
    let body = format!(
        "x = bf16[250,200] parameter(0)
        y = bf16[200,248] parameter(1)
        bias = f32[248] parameter(2)
        gain = f32[250] parameter(3)
        residual = bf16[250,248] parameter(4)
        s0 = f32[250,248] dot(x, y), {MATRIX}
        biases = f32[250,248] broadcast(bias), dimensions={{1}}
        gains = f32[250,248] broadcast(gain), dimensions={{0}}
        widened = f32[250,248] convert(residual)
        {}
        narrow = bf16[250,248] convert(s8)
        wide = f32[250,248] add(s7, s0)",
        String::from_iter((0..8).map(step))
    );
    let case = whole_numbers(&body, &["x", "y", "bias", "gain", "residual"]);
    let [hopper, _] = check(&case);
    for (tile, warps) in [([128, 128], 4), ([128, 256], 8), ([256, 64], 8)] {
        let tiles = format!("{}, calls=", config(&[tile.into(), tile.into()], warps));
        let tiled = case.compile_instead(&hopper.fused().to_string().replace("calls=", &tiles));
        assert_eq!(paths(&tiled), ["wgmma"]);
        case.check_with(&[&tiled]);
    }
}

#[test]
fn products_that_share_an_operand_share_a_kernel() {
    let body = format!(
        "x = bf16[136,64] parameter(0)
        g = bf16[64,72] parameter(1)
        u = bf16[64,72] parameter(2)
        gate = f32[136,72] dot(x, g), {MATRIX}
        up = f32[136,72] dot(x, u), {MATRIX}
        gated = f32[136,72] multiply(gate, up)"
    );
    for program in check(&whole_numbers(&body, &["x", "g", "u"])) {
        assert_eq!((program.kernels().len(), paths(&program).len()), (1, 1));
    }
}

#[test]
fn quantised_weights_are_converted_and_scaled_in_the_kernel() {
    for weights in [S8, U8, S4, F8E4M3FN] {
        let body = format!(
            "x = bf16[16,200] parameter(0)
            w = {weights}[200,272] parameter(1)
            scale = bf16[272] parameter(2)
            wide = bf16[200,272] convert(w)
            scales = bf16[200,272] broadcast(scale), dimensions={{1}}
            real = bf16[200,272] multiply(wide, scales)
            z = f32[16,272] dot(x, real), {MATRIX}"
        );
        let range = if weights == U8 { 0..=7 } else { -7..=7 };
        let [hopper, _] = check(&whole_numbers(&body, &["x", "scale"]).within(&["w"], range));
        assert_eq!((hopper.kernels().len(), paths(&hopper).len()), (1, 1), "{weights}");
    }
}

/// The prologue turns a padded 0 into 1, which must not reach the sum.
#[test]
fn slices_transposes_and_ragged_depth_in_a_prologue() {
    let body = format!(
        "stack = bf16[3,72,80] parameter(0)
        y = bf16[96,100] parameter(1)
        layer = s32[] parameter(2)
        zero = s32[] constant(0)
        one = bf16[] constant(1)
        slab = bf16[1,72,80] dynamic-slice(stack, layer, zero, zero), dynamic_slice_sizes={{1,72,80}}
        flat = bf16[72,80] reshape(slab)
        x = bf16[80,72] transpose(flat), dimensions={{1,0}}
        part = bf16[72,64] slice(y), slice={{[8:80], [3:67]}}
        ones = bf16[72,64] broadcast(one), dimensions={{}}
        raised = bf16[72,64] add(part, ones)
        z = f32[80,64] dot(x, raised), {MATRIX}
        square = f32[80,80] dot(x, flat), {MATRIX}"
    );
    for layer in [-4, 1, 9] {
        check(&whole_numbers(&body, &["stack", "y"]).filled("layer", |_| layer.into()));
    }
}

#[test]
fn a_skinny_product_is_split_along_its_depth() {
    for depth in [8192, 5001] {
        let body = format!(
            "x = bf16[8,{depth}] parameter(0)\ny = bf16[{depth},64] parameter(1)\nz = bf16[8,64] dot(x, y), {MATRIX}"
        );
        let case = whole_numbers(&body, &["x", "y"]);
        assert!(case.check().fused().to_string().contains("z.partial"));
        // Whether the chunks' sum is a kernel of its own is a close call, which differs between GPUs.
        let compilation = case.compile_for(&case.module, &DeviceDescription::h100());
        assert!(compilation.kernels()[0].name.contains("partial") && compilation.kernels().len() == 2);
    }
}

#[test]
fn factors_that_cannot_be_zero_add_nothing_past_their_depth() {
    for (rows, depth) in [(8, 5001), (64, 37)] {
        let body = format!(
            "x = f8e8m0fnu[{rows},{depth}] parameter(0)  y = f8e8m0fnu[{depth},64] parameter(1)
             z = f64[{rows},64] dot(x, y), {MATRIX}"
        );
        let least = |_| 0.5f64.powi(127);
        check(&Case::new(&body).filled("x", least).filled("y", least).exact());
    }
}

#[test]
fn a_deep_product_with_too_few_tiles_is_split_with_no_padding() {
    let body = format!(
        "x = bf16[256,16008] parameter(0)\ny = bf16[16008,256] parameter(1)\nz = f32[256,256] dot(x, y), {MATRIX}"
    );
    let case = Case::new(&body);
    let compilation = case.compile_as_if_large(132);
    assert!(compilation.kernels()[0].name.contains("partial") && !compilation.fused().to_string().contains(" pad("));
    // Each row of `x` picks one row of `y`, so the evaluator's slow product is not needed.
    let (picked, value) = (|row: usize| 62 * row + 197, |at: usize| (at % 251) as f64);
    let case = case.filled("x", |i| f64::from(i % 16008 == picked(i / 16008))).filled("y", value);
    let result = &case.execute(&compilation)[0];
    assert!((0..256 * 256).all(|i| result.get_f64(i) == value(picked(i / 256) * 256 + i % 256)));
}

#[test]
fn a_large_product_has_its_odd_rows_padded() {
    let (rows, depth, columns) = (1024, 959, 1019);
    let body = format!(
        "x = bf16[{rows},{depth}] parameter(0)\ny = bf16[{depth},{columns}] parameter(1)\nz = bf16[{rows},{columns}] dot(x, y), {MATRIX}"
    );
    let case = Case::new(&body);
    let compilation = case.compile_as_if_large(132);
    assert!(["bf16[1024,960]", "bf16[960,1024]"].iter().all(|shape| compilation.fused().to_string().contains(shape)));
    let (picked, value) = (|row: usize| row * 7 % depth, |at: usize| (at % 251) as f64);
    let case = case.filled("x", |i| f64::from(i % depth == picked(i / depth))).filled("y", value);
    let result = &case.execute(&compilation)[0];
    assert!((0..rows * columns).all(|i| result.get_f64(i) == value(picked(i / columns) * columns + i % columns)));
}

/// On real numbers, each algorithm must be as precise as it promises.
#[test]
fn precisions_and_algorithms() {
    let levels: [(&str, f64); 8] = [
        ("operand_precision={highest,highest}", 2e-6),
        ("algorithm=dot_f32_f32_f32", 2e-6),
        ("algorithm=dot_bf16_bf16_f32_x9", 2e-6),
        ("algorithm=dot_bf16_bf16_f32_x6", 2e-6),
        ("algorithm=dot_tf32_tf32_f32_x3", 4e-6),
        ("algorithm=dot_bf16_bf16_f32_x3", 5e-5),
        ("algorithm=dot_tf32_tf32_f32", 1e-3),
        // The evaluator rounds the factors for this one too.
        ("algorithm=dot_bf16_bf16_f32", 2e-6),
    ];
    for (attribute, error) in levels {
        let body = format!(
            "x = f32[70,64] parameter(0)\ny = f32[64,40] parameter(1)\nz = f32[70,40] dot(x, y), {MATRIX}, {attribute}"
        );
        let case = Case::new(&body).expect(Expect::Close(Tolerance(error)));
        check(&case).iter().for_each(|program| assert_eq!(paths(program).len(), 1, "{attribute}"));
    }
}

#[test]
fn an_infinite_factor_cut_into_pieces_stays_infinite() {
    let body = format!(
        "x = f32[32,32] parameter(0)\ny = f32[32,32] parameter(1)\nz = f32[32,32] dot(x, y), {MATRIX}, algorithm=dot_bf16_bf16_f32_x6"
    );
    check(&Case::new(&body).filled("x", |i| if i == 40 { f64::INFINITY } else { 1.0 }).within(&["y"], 1..=3).exact());
}

#[test]
fn eight_bit_floats_of_either_format_go_to_wgmma() {
    for (a, b) in [(F8E4M3FN, F8E4M3FN), (F8E4M3FN, F8E5M2)] {
        let body = format!(
            "x = {a}[136,400] parameter(0)
            w = {b}[264,400] parameter(1)
            z = f32[136,264] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}"
        );
        assert_eq!(paths(&check(&whole_numbers(&body, &["x", "w"]))[0]), ["wgmma"]);
    }
}

#[test]
fn a_tile_that_is_no_power_of_two_fills_the_wave() {
    let body = format!(
        "x = bf16[128,192] parameter(0)
        w = bf16[192,384] parameter(1)
        bias = f32[384] parameter(2)
        z = f32[128,384] dot(x, w), {MATRIX}
        biases = f32[128,384] broadcast(bias), dimensions={{1}}
        y = f32[128,384] add(z, biases)"
    );
    let case = whole_numbers(&body, &["x", "w", "bias"]);
    let hopper = case.compile_for(&case.module, &bound_by_arithmetic(device().description(), 2));
    case.check_with(&[&hopper]);
    assert!(hopper.kernels()[0].schedule.contains("x192x"), "{}", hopper.kernels()[0].schedule);
}

#[test]
fn complex_products_use_tensor_cores() {
    let body = format!(
        "a = f32[128,96] parameter(0)
        b = f32[128,96] parameter(1)
        c = f32[96,100] parameter(2)
        d = f32[96,100] parameter(3)
        x = c64[128,96] complex(a, b)
        y = c64[96,100] complex(c, d)
        z = c64[128,100] dot(x, y), {MATRIX}"
    );
    for program in check(&whole_numbers(&body, &["a", "b", "c", "d"])) {
        assert!(paths(&program).iter().any(|path| path.contains("mma")), "{}", program.fused());
    }
}

#[test]
fn eight_bit_blocks_are_multiplied_as_they_are_and_their_sums_scaled() {
    for (scales, length) in [("f32", 128), ("bf16", 32)] {
        let blocks = 256 / length;
        let body = format!(
            "a = f8e4m3fn[128,256] parameter(0)  b = f8e5m2[64,256] parameter(1)
             s = {scales}[128,{blocks}] parameter(2)  t = {scales}[2,2] parameter(3)
             c = f32[128,64] scaled-dot(a, b, s, t), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}"
        );
        let [hopper, _] = check(&whole_numbers(&body, &["a", "b", "s", "t"]));
        assert!(hopper.kernels().iter().filter(|it| it.schedule.contains("products")).count() == 1);
        assert!(!hopper.fused().to_string().contains("f32[128,256]"));
    }
}

/// Each sum has one term of 2^16 and many of 1, which sums of 14 bits would drop.
#[test]
fn eight_bit_floats_keep_every_digit_where_that_is_asked_for() {
    let case = |attributes: &str| {
        let body = format!(
            "a = f8e4m3fn[256,256] parameter(0)  b = f8e4m3fn[256,256] parameter(1)
             c = f32[256,256] dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}{attributes}"
        );
        let factor = |at: usize| if at.is_multiple_of(256) { 256.0 } else { 1.0 };
        Case::new(&body).filled("a", factor).filled("b", factor).exact()
    };
    let sums_coarsely = |case: &Case| {
        let hopper = case.compile_for(&case.module, &bound_by_arithmetic(&DeviceDescription::h100(), 2));
        hopper.ir().iter().any(|ir| ir.ptx.as_ref().unwrap().contains(".f32.e4m3.e4m3"))
    };
    let case = |attributes| case(attributes).options(|options| options.keep_ir = true);
    assert!(sums_coarsely(&case("")));
    for case in
        [case(", operand_precision={high,high}"), case(", operand_precision={highest,highest}"), case("").strict(true)]
    {
        assert!(!sums_coarsely(&case));
        case.check();
    }
}
