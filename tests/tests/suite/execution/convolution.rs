//! Convolutions that are large enough to be matrix products. Factors are small whole numbers, so every sum is exact.

use super::case::{Case, bound_by_arithmetic, device};
use super::products::{check, paths, whole_numbers};
use super::values::{Random, seeds_from};

/// A convolution of `x` by `w`, from their shapes and its own.
fn case([x, w, y]: [&str; 3], attributes: &str) -> Case {
    whole_numbers(
        &format!("x = {x} parameter(0)\nw = {w} parameter(1)\ny = {y} convolution(x, w), {attributes}"),
        &["x", "w"],
    )
}

/// Checks it, and how many of Hopper's kernels use `wgmma`, as all that multiply must.
#[track_caller]
fn check_on_wgmma(shapes: [&str; 3], attributes: &str, kernels: usize) {
    let case = case(shapes, attributes);
    let hopper = case.compile_for(&case.module, &bound_by_arithmetic(device().description(), 2));
    case.check_with(&[&hopper, &case.compile_for_ampere()]);
    assert_eq!(paths(&hopper), vec!["wgmma"; kernels], "{}", hopper.fused());
}

#[test]
fn padding_strides_and_dilation_in_each_number_of_dimensions() {
    check_on_wgmma(
        ["bf16[3,100,56]", "bf16[5,56,56]", "f32[3,96,56]"],
        "window={size=5 pad=2_2 rhs_dilate=2}, dim_labels=b0f_0io->b0f",
        1,
    );
    check_on_wgmma(
        ["bf16[8,8,8,32]", "bf16[16,3,3,32]", "f32[8,8,8,16]"],
        "window={size=3x3 pad=1_1x1_1}, dim_labels=b01f_o01i->b01f",
        1,
    );
    let strided = "window={size=3x3 stride=2x2 pad=0_1x1_0 rhs_reversal=1x0}, dim_labels=b01f_01io->b01f";
    check_on_wgmma(["f16[8,8,8,64]", "f16[3,3,64,32]", "f32[8,4,4,32]"], strided, 1);
    let solid = "window={size=2x2x2 pad=0_1x1_0x1_0}, dim_labels=b012f_012io->b012f";
    check_on_wgmma(["bf16[2,4,4,4,64]", "bf16[2,2,2,64,64]", "f32[2,4,4,4,64]"], solid, 1);
}

#[test]
fn channels_first_and_tf32() {
    check_on_wgmma(
        ["bf16[4,32,8,8]", "bf16[32,32,3,3]", "f32[4,32,8,8]"],
        "window={size=3x3 pad=1_1x1_1}, dim_labels=bf01_oi01->bf01",
        1,
    );
    check_on_wgmma(
        ["f32[8,8,8,32]", "f32[32,3,3,32]", "f32[8,8,8,32]"],
        "window={size=3x3 pad=1_1x1_1}, dim_labels=b01f_o01i->b01f",
        1,
    );
}

#[test]
fn few_channels_and_odd_ones() {
    check(&case(
        ["bf16[2,32,32,3]", "bf16[7,7,3,16]", "f32[2,16,16,16]"],
        "window={size=7x7 stride=2x2 pad=2_3x3_2}, dim_labels=b01f_01io->b01f",
    ));
    check(&case(
        ["bf16[8,32,32,3]", "bf16[8,8,3,48]", "f32[8,4,4,48]"],
        "window={size=8x8 stride=8x8}, dim_labels=b01f_01io->b01f",
    ));
    check(&case(
        ["bf16[4,8,8,35]", "bf16[3,3,35,13]", "f32[4,8,8,13]"],
        "window={size=3x3 pad=1_1x1_1}, dim_labels=b01f_01io->b01f",
    ));
}

#[test]
fn weight_gradients() {
    let labels = "dim_labels=f01b_i01o->01bf";
    for (shapes, window) in [
        (["bf16[8,8,8,64]", "bf16[8,4,4,32]", "f32[3,3,64,32]"], "size=4x4 pad=1_0x1_0 rhs_dilate=2x2"),
        (["bf16[8,8,8,64]", "bf16[8,8,8,40]", "f32[1,1,64,40]"], "size=8x8"),
        (["bf16[2,32,32,3]", "bf16[2,16,16,16]", "f32[7,7,3,16]"], "size=16x16 pad=2_3x2_3 rhs_dilate=2x2"),
        (["bf16[4,8,8,35]", "bf16[4,8,8,13]", "f32[3,3,35,13]"], "size=8x8 pad=1_1x1_1"),
    ] {
        check(&case(shapes, &format!("window={{{window}}}, {labels}")));
    }
}

#[test]
fn a_long_weight_gradient_is_summed_in_groups_of_images() {
    let window = "window={size=16x16 pad=0_1x0_0}, dim_labels=f01b_i01o->01bf";
    let case = case(["bf16[8,16,16,64]", "bf16[8,16,16,64]", "f32[2,1,64,64]"], window);
    let program = case.compile_for(&case.module, &bound_by_arithmetic(device().description(), 8));
    case.check_with(&[&program]);
    assert!(program.fused().to_string().contains("feature_group_count"), "{}", program.fused());
    assert_eq!(paths(&program), ["wgmma"]);
}

#[test]
fn the_weight_gradient_of_few_images_is_summed_in_bands_of_them() {
    for (x, rows) in [("bf16[1,128,64,16]", "pad=1_1x0_0"), ("bf16[1,256,64,16]", "pad=0_1x0_0 rhs_dilate=2x1")] {
        let window = format!("window={{size=128x64 {rows}}}, dim_labels=f01b_i01o->01bf");
        let case = case([x, "bf16[1,128,64,16]", "f32[3,1,16,16]"], &window);
        let program = case.compile_for(&case.module, &bound_by_arithmetic(device().description(), 48));
        case.check_with(&[&program]);
        assert!(program.fused().to_string().contains("feature_group_count"), "{}", program.fused());
    }
}

#[test]
fn a_filter_of_one_channel_is_a_stencil() {
    let filter = case(
        ["f32[2,1,20,30]", "f32[1,1,7,7]", "f32[2,1,20,15]"],
        "window={size=7x7 stride=1x2 pad=3_3x3_2}, dim_labels=bf01_oi01->bf01",
    );
    assert!(!filter.check().fused().to_string().contains(" convolution("));
}

const TRANSPOSED: &str = "window={size=3x3 pad=2_1x1_2 lhs_dilate=2x2}, dim_labels=b01f_01oi->b01f";
const OF_TRANSPOSED: [&str; 3] = ["bf16[8,4,4,32]", "bf16[3,3,16,32]", "f32[8,8,8,16]"];

#[test]
fn transposed_convolutions_multiply_no_holes() {
    for (shapes, attributes) in [
        (OF_TRANSPOSED, TRANSPOSED),
        (
            ["bf16[8,4,4,64]", "bf16[1,1,64,32]", "f32[8,8,8,32]"],
            "window={size=1x1 pad=0_1x0_1 lhs_dilate=2x2}, dim_labels=b01f_01io->b01f",
        ),
        (
            ["f32[2,20,32]", "f32[32,32,2]", "f32[2,184,2]"],
            "window={size=32 pad=31_31 lhs_dilate=8}, dim_labels=b0f_0io->b0f",
        ),
    ] {
        let case = case(shapes, attributes);
        let program = case.compile_as_if_large(2);
        case.check_with(&[&program]);
        let fused = program.fused().to_string();
        assert!(!fused.contains("lhs_dilate") || shapes[0].starts_with("f32"), "{fused}");
    }
}

/// A hole times an infinite weight is NaN, and an infinite pixel reaches only the results whose windows hold it.
#[test]
fn rewritten_convolutions_spread_what_is_not_finite_as_hlo_does() {
    let stem = "window={size=7x7 stride=2x2 pad=2_3x3_2}, dim_labels=b01f_01io->b01f";
    for (shapes, attributes) in
        [(OF_TRANSPOSED, TRANSPOSED), (["bf16[2,32,32,3]", "bf16[7,7,3,16]", "f32[2,16,16,16]"], stem)]
    {
        for parameter in ["x", "w"] {
            let case = case(shapes, attributes)
                .filled(parameter, |i| if i == 1234 { f64::INFINITY } else { (i % 3) as f64 - 1.0 });
            case.check_with(&[&case.compile_as_if_large(2)]);
        }
    }
}

#[test]
fn random_forms() {
    for seed in seeds_from("HLOFUSE_CONVOLUTION_SEEDS", 0..12) {
        println!("seed {seed}");
        let mut random = Random::new(seed);
        let (mut sizes, mut fields): ([Vec<i64>; 3], [Vec<String>; 6]) = Default::default();
        for _ in 0..2 {
            let [size, stride, holes, gaps] =
                [&[1, 2, 3, 4, 9][..], &[1, 1, 2], &[1, 1, 2, 3], &[1, 1, 2]].map(|among| random.pick(among));
            let (low, high, reach) = (random.within(-1..=3), random.within(0..=3), (size - 1) * gaps + 1);
            let input = random.within(3..=8) + reach / holes;
            let output = ((input - 1) * holes + 1 + low + high - reach) / stride + 1;
            sizes.iter_mut().zip([input, size, output]).for_each(|(all, own)| all.push(own));
            let texts = [size, stride, holes, gaps, random.within(0..=1)].map(|n| n.to_string());
            fields
                .iter_mut()
                .zip(texts.into_iter().chain([format!("{low}_{high}")]))
                .for_each(|(all, own)| all.push(own));
        }
        let [inputs, outputs] = [(); 2].map(|()| random.pick(&[3, 16, 20, 32]));
        let work = inputs * outputs * sizes[1].iter().chain(&sizes[2]).product::<i64>();
        let ([[a, b], [c, d], [e, f]], batch) = (sizes.map(|own| [own[0], own[1]]), (1 << 20) / work + 1);
        let ty = random.pick(&["bf16", "f32"]);
        let (x, y, labels) = match random.pick(&[true, false]) {
            true => (format!("{batch},{a},{b},{inputs}"), format!("{batch},{e},{f},{outputs}"), "b01f_01io->b01f"),
            false => (format!("{inputs},{batch},{a},{b}"), format!("{e},{f},{outputs},{batch}"), "fb01_01io->01fb"),
        };
        let names = ["size", "stride", "lhs_dilate", "rhs_dilate", "rhs_reversal", "pad"];
        let window: Vec<String> =
            names.iter().zip(fields).map(|(name, values)| format!("{name}={}", values.join("x"))).collect();
        let shapes = [format!("{ty}[{x}]"), format!("{ty}[{c},{d},{inputs},{outputs}]"), format!("f32[{y}]")];
        let case = case(
            shapes.each_ref().map(String::as_str),
            &format!("window={{{}}}, dim_labels={labels}", window.join(" ")),
        );
        case.check_with(&[&case.compile_as_if_large(2)]);
    }
}

#[test]
fn small_depthwise_windows_are_stencils() {
    for (shapes, window, labels) in [
        (["bf16[2,9,10,24]", "bf16[3,3,1,24]", "bf16[2,9,10,24]"], "size=3x3 pad=1_1x1_1", "b01f_01io->b01f"),
        (
            ["f32[24,2,9,10]", "f32[24,1,2,3]", "f32[2,24,4,3]"],
            "size=2x3 stride=2x3 pad=0_0x-1_3 rhs_dilate=1x2 rhs_reversal=1x0",
            "fb01_oi01->bf01",
        ),
        (["f16[3,7,24]", "f16[4,1,24]", "f32[3,15,24]"], "size=4 pad=3_2 lhs_dilate=2", "b0f_0io->b0f"),
    ] {
        let case = case(shapes, &format!("window={{{window}}}, dim_labels={labels}, feature_group_count=24"));
        let program = case.filled("w", |i| if i == 5 { f64::INFINITY } else { (i % 5) as f64 - 2.0 }).check();
        assert!(
            program.kernels().len() == 1 && !program.fused().to_string().contains("convolution("),
            "{}",
            program.fused()
        );
    }
}
