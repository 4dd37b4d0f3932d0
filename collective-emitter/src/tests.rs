use hlofuse_hlo_ir::config::GpuBackendConfig;
use hlofuse_hlo_ir::{Instruction, Module};
use hlofuse_stream_executor::DeviceDescription;
use hlofuse_triton_emitter::lowering::tt::Parameter;
use hlofuse_triton_emitter::{BlockLevelParameters, KernelOptions, Numerics, TiledFusion, load_dialects};

use super::*;

/// A module whose root is a fusion of one all-reduce.
fn fused(shape: &str, ranks: usize) -> Module {
    let ids = Vec::from_iter((0..ranks).map(|rank| rank.to_string())).join(",");
    let text = format!(
        "sum {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }}
         body {{ x = {shape} parameter(0)  ROOT y = {shape} all-reduce(x), replica_groups={{{{{ids}}}}}, to_apply=sum }}
         ENTRY main {{ x = {shape} parameter(0)  ROOT y = {shape} fusion(x), kind=kLoop, calls=body }}"
    );
    text.parse().unwrap()
}

fn root(module: &Module) -> &Instruction {
    &module.entry()[module.entry().root()]
}

fn tiled<'a>(module: &'a Module, device: &'a DeviceDescription) -> TiledFusion<'a> {
    let parameters = BlockLevelParameters::from(&block_level_config(module, root(module), device).unwrap());
    TiledFusion::new(module, module.find("body").unwrap(), Some(&parameters), device, Numerics::default()).unwrap()
}

#[test]
fn launch_shapes_are_those_of_xla() {
    let device = DeviceDescription::h100();
    for (elements, ranks, strategy, blocks, tile, sub_tile) in
        [(65536, 2, Strategy::OneShot, 24, 4096, 4096), (131072, 8, Strategy::TwoShot, 8, 16384, 2048)]
    {
        let expected = LaunchShape { blocks, num_warps: 16, tile: vec![tile], sub_tile: vec![sub_tile] };
        assert_eq!(LaunchShape::new(&[elements], ranks, strategy, &device), expected);
        let module = fused(&format!("f32[{elements}]"), ranks);
        let config = block_level_config(&module, root(&module), &device).unwrap();
        assert_eq!((config.num_warps, config.num_ctas, config.num_stages), (16, 1, 1));
        assert_eq!(config.output_tiles[0].sizes, [tile]);
        let exchange = Exchange::of(&tiled(&module, &device)).unwrap().unwrap();
        assert_eq!(exchange.to_string(), format!("{strategy} all-reduce among {ranks} ranks"));
    }
    assert_eq!(LaunchShape::new(&[3, 10_000], 2, Strategy::OneShot, &device).tile, [2, 4096]);
}

#[test]
fn a_refusal_has_a_reason_and_changes_nothing() {
    let device = DeviceDescription::h100();
    let refusals = [
        ("f32[524289]", 2, Refusal::Size(2_097_156)),
        ("f32[8]", 9, Refusal::GroupSize(9)),
        ("f32[8]", 1, Refusal::GroupSize(1)),
    ];
    for (shape, ranks, refusal) in refusals {
        let module = fused(shape, ranks);
        let mut fusion = root(&module).clone();
        assert_eq!(try_set_backend_config(&module, &mut fusion, &device), Err(refusal));
        assert_eq!(&fusion, root(&module));
    }
    let module = fused("f32[524288]", 3);
    let mut fusion = root(&module).clone();
    try_set_backend_config(&module, &mut fusion, &device).unwrap();
    let config = fusion.config::<GpuBackendConfig>().unwrap().fusion_backend_config.unwrap();
    assert_eq!(config.kind, "__triton_collective");
    assert_eq!(config.block_level_fusion_config, block_level_config(&module, &fusion, &device).ok());
}

#[test]
fn the_signature_and_the_shapes_agree() {
    let (module, device) = (fused("f32[65536]", 2), DeviceDescription::h100());
    let exchange = Exchange::of(&tiled(&module, &device)).unwrap().unwrap();
    let shapes = Vec::from_iter(unmanaged_arguments(&exchange).iter().map(ToString::to_string));
    assert_eq!(shapes, ["s64[3]", "s32[1,16,8]", "f32[16,2,4096]", "s32[]", "s32[]", "s32[]", "s32[]"]);
    let mut parameters = vec![Parameter::I32];
    assert_eq!(add_metadata_arguments(&mut parameters, &exchange), shapes.len());
    assert_eq!(
        Vec::from_iter(parameters.iter().map(|it| *it == Parameter::I32)),
        [1, 0, 0, 0, 1, 1, 1, 1].map(|it| it == 1)
    );
}

#[test]
fn peers_are_read_by_wide_coherent_loads() {
    let (device, context, options) = (DeviceDescription::a100(), load_dialects(), KernelOptions::default());
    for (shape, barriers, tiles_read) in [("f32[65536]", 1, 4), ("f32[131072]", 2, 2)] {
        let module = fused(shape, 4);
        let fusion = tiled(&module, &device);
        let exchange = Exchange::of(&fusion).unwrap().unwrap();
        let ir = create_triton_module(&context, "k", &fusion, &options).unwrap();
        let ptx = compile_triton_to_llvm(&ir, &fusion, &options).unwrap().ptx().unwrap();
        let count = |instruction: &str| ptx.matches(instruction).count();
        assert_eq!([count("st.release.sys"), count("ld.acquire.sys")], [barriers; 2]);
        // Only the operand may come through the read-only cache, and each thread has one tile's worth of that.
        let own = count("ld.global.nc");
        assert_eq!(own as i64, exchange.sites[0].elements / (4 * 32 * i64::from(fusion.schedule().num_warps)));
        assert_eq!(count("ld.global.v4.b32"), own * tiles_read, "{ptx}");
        assert!(ptx.contains("%globaltimer") && !ptx.contains("trap"), "{ptx}");
    }
}
