use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::{DEVICES, OPERATIONS, in_module, module};
use crate::{ArrayLiteral, Builder, ElementType, Instruction, Layout, Module, Op, read};

#[track_caller]
fn assert_round_trips(module: &Module) {
    for bytes in [module.to_string().into_bytes(), module.to_proto().unwrap(), module.to_hlo_proto().unwrap()] {
        let read = read(&bytes).unwrap_or_else(|error| panic!("{error}"));
        assert!(read == *module, "{module}\nbecame\n{read}");
    }
}

#[test]
fn every_operation_survives_text_and_proto() {
    assert_round_trips(&module(OPERATIONS));
    assert_round_trips(&module(DEVICES));
    assert_round_trips(&module(r#"main { y = () tuple(), frontend_attributes={"not a name"="1"} }"#));
    assert_round_trips(&module(&DEVICES.replacen('\n', ", is_scheduled=true, replica_count=2, num_partitions=3\n", 1)));
}

/// The `.pb` files are what jaxlib 0.11.2 makes of the texts, with `hlo_module_from_text(text)` and then
/// `as_serialized_hlo_module_proto()`. It reorders instructions.
#[test]
fn protos_written_by_xla_read_as_their_text() {
    let lines = |module: &Module| -> BTreeSet<String> {
        let instructions =
            module.computations().flat_map(|(_, computation)| computation.ids().map(move |id| (computation, id)));
        instructions.map(|(it, id)| module.display_instruction(it, id).to_string()).collect()
    };
    let protos = [&include_bytes!("../../testdata/operations.pb")[..], include_bytes!("../../testdata/devices.pb")];
    for (text, proto) in [OPERATIONS, DEVICES].into_iter().zip(protos) {
        let (ours, theirs) = (module(text), read(proto).unwrap());
        let differing = &lines(&ours) ^ &lines(&theirs);
        assert!(differing.is_empty(), "{differing:#?}");
        assert_eq!(
            (ours.entry_signature(), ours.input_output_alias),
            (theirs.entry_signature(), theirs.input_output_alias)
        );
        assert_eq!((ours.stack_frames, ours.attributes), (theirs.stack_frames, theirs.attributes));
    }
}

#[test]
fn a_proto_has_no_name_twice() {
    let module = read(&module(&in_module("a.1 = f32[] parameter(0)")).to_proto().unwrap()).unwrap();
    let instructions = module.computations().flat_map(|(_, computation)| computation.iter());
    let names: Vec<_> = instructions.map(|(_, instruction)| &instruction.name).collect();
    assert_eq!(names, ["a", "b", "c", "a.2", "b.1", "c.1", "a.1"]);
}

#[test]
fn an_axis_that_text_cannot_name_is_refused() {
    let mut proto =
        module("main { x = f32[4] parameter(0), sharding={mesh['axis'=2], [{'axis'}]} }").to_proto().unwrap();
    let at = proto.windows(4).position(|window| window == b"axis").unwrap();
    proto[at] = b'}';
    assert!(read(&proto).unwrap_err().to_string().contains("the name of a mesh's axis"));

    for name in ["a/b", "a\u{14}"] {
        let odd = module(&format!("main {{ x = f32[4] parameter(0), sharding={{mesh['{name}'=2], manual}} }}"));
        assert!(odd.to_proto().unwrap_err().to_string().contains("the name of a mesh's axis"));
    }
}

/// Whatever the bytes, reading gives a message or a module that can be written again.
fn read_or_refuse(bytes: &[u8]) {
    match read(bytes) {
        Ok(read) => assert!(module(&read.to_string()) == read),
        Err(error) => assert!(!error.to_string().is_empty()),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn constants_keep_their_bits(
        ty in select(ElementType::ALL),
        dims in prop::collection::vec(0..4i64, 3),
        order in Just(vec![0, 1, 2]).prop_shuffle(),
        mut bytes in prop::collection::vec(prop_oneof![any::<u8>(), select(&[0u8, 0x7f, 0x80, 0xff][..])], 27 * 16),
    ) {
        bytes.truncate(dims.iter().product::<i64>() as usize * ty.widened_bytes());
        let literal = ArrayLiteral::from_bytes(ty, dims, bytes).unwrap();
        let shape = literal.shape().with_layout(Layout::new(order));
        let mut builder = Builder::new("main");
        let root = builder.push(Instruction::new(Op::Constant(literal.into()), shape, []));
        let mut module = Module::new("m");
        module.add_entry(builder.finish(root));
        assert_round_trips(&module);
    }

    #[test]
    fn changing_a_number_never_panics(
        text in select(&[OPERATIONS, DEVICES][..]),
        place: Index,
        number in select(&[0, 1, 2, 7, -1, 1 << 32, i64::MAX, i64::MIN][..]),
    ) {
        let digits: Vec<_> = text.match_indices(|c: char| c.is_ascii_digit()).map(|(at, _)| at).collect();
        let at = *place.get(&digits);
        read_or_refuse(format!("{}{number}{}", &text[..at], &text[at + 1..]).as_bytes());
    }

    #[test]
    fn damaged_files_never_panic(
        file in select(vec![OPERATIONS.as_bytes(), include_bytes!("../../testdata/devices.pb")]),
        place: Index,
        byte: u8,
    ) {
        let mut bytes = file.to_vec();
        read_or_refuse(&bytes[..place.index(bytes.len())]);
        *place.get_mut(&mut bytes) = byte;
        read_or_refuse(&bytes);
    }
}
