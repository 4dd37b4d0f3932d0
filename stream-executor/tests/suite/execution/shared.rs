//! Loaded programs on counted buffers, with the pool, events and graphs behind them.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::{env, thread};

use hlofuse_stream_executor::program::{
    Allocation, BranchSelector, BufferSlice, CustomCall, FillPattern, Kernel, LoopControl, Thunk, ThunkKind,
};
use hlofuse_stream_executor::{
    Argument, Buffer, CallFrame, CustomCallHandler, Device, DeviceBuffer, Error, HandlerError, Handlers, LoadedProgram,
    Platform, Program, Stream,
};

use crate::support::{
    add_argument, add_result, bytes, empty_program, launch, one_launch, run_again, test_device, words_leaf,
};

const WORDS: u32 = 64;

fn is_gpu(device: &Device) -> bool {
    !matches!(device.description().platform, Platform::Host(_))
}

fn counting_from(first: u32) -> Vec<u8> {
    bytes(first..first + WORDS)
}

fn contents(buffer: &Buffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.size() as usize];
    buffer.download(&mut bytes).unwrap();
    bytes
}

fn increment(program: &mut Program, source: BufferSlice, destination: BufferSlice) -> Thunk {
    launch(program, Kernel::new("increment", source.size as u32 / 4, 0), 1, source, destination)
}

fn call(target: &str, source: BufferSlice, destination: BufferSlice) -> Thunk {
    let call = CustomCall::new(target, Vec::new(), vec![words_leaf(source)], vec![words_leaf(destination)]);
    Thunk::new("call", ThunkKind::CustomCall(call))
}

struct Handler(fn(&mut CallFrame<'_>) -> Result<(), HandlerError>);

impl CustomCallHandler for Handler {
    fn call(&self, frame: &mut CallFrame<'_>) -> Result<(), HandlerError> {
        self.0(frame)
    }
}

fn load(device: &Device, program: &Program) -> LoadedProgram {
    let mut handlers = Handlers::default();
    let copy = Handler(|frame| frame.copy(frame.call().operands[0].slice, frame.call().results[0].slice));
    handlers.register("copy", copy).unwrap();
    handlers.register("fail", Handler(|_| Err("on purpose".into()))).unwrap();
    device.load_shared(program, &handlers).unwrap()
}

/// Adds `count` to each word of its argument, through `temporary_bytes` of temporaries.
fn adding(device: &Device, count: usize, temporary_bytes: u64) -> Program {
    let mut program = empty_program(device);
    let source = add_argument(&mut program, WORDS.into(), false);
    let result = add_result(&mut program, WORDS.into());
    let middle = program.add_allocation(Allocation::temp(temporary_bytes)).part(temporary_bytes - 256, 256);
    let places = [vec![source], vec![middle; count - 1], vec![result]].concat();
    program.thunks = places.windows(2).map(|pair| increment(&mut program, pair[0], pair[1])).collect();
    program
}

fn adding_one_in_place(device: &Device) -> Program {
    let mut program = empty_program(device);
    let state = add_argument(&mut program, WORDS.into(), true);
    program.signature.results.push(words_leaf(state));
    program.thunks = vec![increment(&mut program, state, state)];
    program
}

/// Every kind of node, each on the caller's buffers. Its results are its argument plus 2, plus 1 and plus 0, and sevens.
fn of_every_step(device: &Device) -> Program {
    let mut program = empty_program(device);
    let source = add_argument(&mut program, WORDS.into(), false);
    let [twice, called, copied, filled] = [(); 4].map(|()| add_result(&mut program, WORDS.into()));
    let once = program.add_allocation(Allocation::temp(256));
    program.thunks = vec![
        increment(&mut program, source, once),
        increment(&mut program, once, twice),
        call("copy", once, called),
        Thunk::new("copy", ThunkKind::Copy { source, destination: copied }),
        Thunk::new("fill", ThunkKind::Fill { destination: filled, pattern: FillPattern::U32(7) }),
    ];
    program
}

fn check_every_step(results: &[Buffer], first: u32) {
    let expected =
        [counting_from(first + 2), counting_from(first + 1), counting_from(first), bytes([7; WORDS as usize])];
    assert_eq!(Vec::from_iter(results.iter().map(contents)), expected);
}

fn run(program: &LoadedProgram, argument: Argument, stream: &Stream) -> Buffer {
    program.execute(&[argument], stream).unwrap().results.remove(0)
}

#[test]
fn every_kind_of_step_follows_buffers_that_never_repeat() {
    let device = test_device();
    let stream = device.new_stream().unwrap();
    let program = load(&device, &of_every_step(&device));
    let arguments =
        Vec::from_iter((0..10).map(|run| [Argument::Kept(stream.upload(&counting_from(100 * run)).unwrap())]));
    let runs = Vec::from_iter(arguments.iter().map(|arguments| program.execute(arguments, &stream).unwrap()));
    let graphs = program.graph_statistics();
    drop((program, arguments));
    (0..).zip(&runs).for_each(|(run, execution)| check_every_step(&execution.results, 100 * run));
    let expected = if is_gpu(&device) { (2, 10, 8 * 5) } else { (0, 0, 0) };
    assert_eq!((graphs.built, graphs.launched, graphs.patched_nodes), expected);
}

#[test]
fn a_steady_loop_takes_no_more_memory_and_patches_nothing() {
    let device = test_device();
    let stream = device.new_stream().unwrap();
    let program = load(&device, &adding(&device, 6, 4096));
    let mut state = stream.upload(&counting_from(0)).unwrap();
    let mut after = |steps| {
        (0..steps).for_each(|_| state = run(&program, Argument::Kept(state.clone()), &stream));
        stream.synchronize().unwrap();
        let memory = device.memory_statistics();
        (memory.bytes_in_use, memory.peak_bytes_in_use, memory.bytes_reserved, program.graph_statistics().patched_nodes)
    };
    let early = after(10);
    assert_eq!((early.0, early.1), (256, 4096 + 2 * 256));
    assert_eq!(after(200), early);
    assert_eq!(contents(&state), counting_from(6 * 210));
}

#[test]
fn a_short_program_needs_no_graph() {
    let device = test_device();
    let stream = device.new_stream().unwrap();
    let program = load(&device, &adding(&device, 2, 256));
    let result = run(&program, Argument::Kept(stream.upload(&counting_from(0)).unwrap()), &stream);
    assert_eq!(contents(&result), counting_from(2));
    assert_eq!(program.graph_statistics().built, 0);
}

#[test]
fn control_flow_is_in_the_graph_or_else_has_graphs_before_inside_and_after_it() {
    let device = test_device();
    let mut program = empty_program(&device);
    let counter = add_argument(&mut program, 1, true);
    let total = add_result(&mut program, 1);
    let predicate = program.add_allocation(Allocation::temp(1));
    let five = vec![increment(&mut program, total, total); 5];
    let condition = vec![launch(&mut program, Kernel::new("below_five", 1, 0), 1, counter, predicate)];
    let body = [five.clone(), vec![increment(&mut program, counter, counter)]].concat();
    let repeat =
        Thunk::new("loop", ThunkKind::While { control: LoopControl::Predicate { condition, predicate }, body });
    let clear = Thunk::new("clear", ThunkKind::Fill { destination: total, pattern: FillPattern::U8(0) });
    program.thunks = [vec![clear], five.clone(), vec![repeat], five].concat();

    let stream = device.new_stream().unwrap();
    let program = load(&device, &program);
    let totals = [2, 9, 0].map(|start| run(&program, Argument::Kept(stream.upload(&bytes([start])).unwrap()), &stream));
    assert_eq!(totals.each_ref().map(contents), [25, 10, 35].map(|total| bytes([total])));
    let is_set = |name, value| std::env::var(name).is_ok_and(|it| it == value);
    let is_refused = is_set("MOCK_REFUSE_CONDITIONALS", "1");
    let expected = match is_refused || is_set("MOCK_DRIVER", "12000") {
        _ if !is_gpu(&device) => (0, 0),
        true => (3 * 2 + 3 + 5, 4 + 1 + 6),
        false => (3, 0),
    };
    let graphs = program.graph_statistics();
    assert_eq!((graphs.launched, graphs.host_waits), expected, "{:?}", program.graph_refusal());
    assert_eq!(program.graph_refusal().is_some(), is_refused);
}

/// A long counted loop, in one of many branches, in a loop on data. Every run has other addresses.
#[test]
fn control_flow_nests_and_is_patched() {
    let device = test_device();
    let mut program = empty_program(&device);
    let counter = add_argument(&mut program, 1, true);
    let total = add_result(&mut program, 1);
    let predicate = program.add_allocation(Allocation::temp(1));
    let add = increment(&mut program, total, total);
    let times = |count| {
        vec![Thunk::new("add", ThunkKind::While { control: LoopControl::TripCount(count), body: vec![add.clone()] })]
    };
    let branches = [1, 20, 0, 10_301, 300, 7].map(times).into();
    let case = Thunk::new("case", ThunkKind::Conditional { selector: BranchSelector::Index(counter), branches });
    let condition = vec![launch(&mut program, Kernel::new("below_five", 1, 0), 1, counter, predicate)];
    let body = vec![case, increment(&mut program, counter, counter)];
    program.thunks = vec![
        Thunk::new("clear", ThunkKind::Fill { destination: total, pattern: FillPattern::U8(0) }),
        Thunk::new("loop", ThunkKind::While { control: LoopControl::Predicate { condition, predicate }, body }),
    ];

    let stream = device.new_stream().unwrap();
    let program = load(&device, &program);
    let totals =
        [0, 4, 5, 2].map(|start| run(&program, Argument::Kept(stream.upload(&bytes([start])).unwrap()), &stream));
    assert_eq!(totals.each_ref().map(contents), [10_622, 300, 0, 10_601].map(|total| bytes([total])));
}

#[test]
fn only_a_buffer_that_nobody_else_can_read_is_overwritten() {
    let device = test_device();
    let stream = device.new_stream().unwrap();
    let program = load(&device, &adding_one_in_place(&device));
    assert!(program.overwrites_argument(0));

    let first = stream.upload(&counting_from(0)).unwrap();
    let address = first.address();
    let last = (0..20).fold(first, |state, _| run(&program, Argument::Donated(state), &stream));
    assert_eq!(last.address(), address);
    for argument in [Argument::Kept(last.clone()), Argument::Donated(last.clone())] {
        assert_eq!(contents(&run(&program, argument, &stream)), counting_from(21));
        assert_eq!(contents(&last), counting_from(20));
    }

    let donated = [Argument::Donated(last)];
    program.execute(&donated, &stream).unwrap();
    assert!(program.execute(&donated, &stream).unwrap_err().to_string().contains("was donated"));
    assert!(donated[0].buffer().download(&mut counting_from(0)).unwrap_err().to_string().contains("was donated"));
}

#[test]
fn results_that_lie_in_other_allocations_are_copied_out() {
    let device = test_device();
    let mut program = empty_program(&device);
    let argument = add_argument(&mut program, 2, false);
    let constant = program.add_allocation(Allocation::constant(bytes([8, 9])));
    let result = add_result(&mut program, 2);
    program.thunks = vec![increment(&mut program, constant, result)];
    program
        .signature
        .results
        .extend([argument, constant, result, result.part(4, 4), result.part(0, 0)].map(words_leaf));

    let stream = device.new_stream().unwrap();
    let arguments = [Argument::Donated(stream.upload(&bytes([1, 2])).unwrap())];
    let results = load(&device, &program).execute(&arguments, &stream).unwrap().results;
    let expected = [&[9, 10][..], &[1, 2], &[8, 9], &[9, 10], &[10], &[]].map(|words| bytes(words.iter().copied()));
    assert_eq!(Vec::from_iter(results.iter().map(contents)), expected);
    assert_ne!(results[0].address(), results[3].address());
    assert_eq!(contents(arguments[0].buffer()), bytes([1, 2]));
}

#[test]
fn programs_take_their_temporaries_only_while_they_run() {
    const MIB: u64 = 1 << 20;
    let device = test_device();
    let stream = device.new_stream().unwrap();
    let programs = Vec::from_iter((1..=40).map(|mebibytes| load(&device, &adding(&device, 2, mebibytes * MIB))));
    let first = stream.upload(&counting_from(0)).unwrap();
    let last = programs.iter().fold(first, |state, program| run(program, Argument::Kept(state), &stream));
    assert_eq!(contents(&last), counting_from(80));
    drop(last);
    stream.synchronize().unwrap();
    let memory = device.memory_statistics();
    assert_eq!((memory.bytes_in_use, memory.peak_bytes_in_use), (0, 40 * MIB + 512));
    assert_eq!((memory.largest_allocation, memory.allocations), (40 * MIB, 81));
    assert!(memory.bytes_reserved < 200 * MIB, "{memory:?}");
}

#[test]
fn a_run_that_does_not_fit_loses_nothing() {
    let device = test_device();
    let stream = device.new_stream().unwrap();
    let fitting = adding_one_in_place(&device);
    let mut state = [Argument::Donated(stream.upload(&counting_from(0)).unwrap())];
    let sizes = [1 << 50, device.description().memory_bytes];
    for size in sizes.into_iter().take(if is_gpu(&device) { 2 } else { 1 }) {
        let mut large = fitting.clone();
        large.add_allocation(Allocation::result(size));
        let error = load(&device, &large).execute(&state, &stream).unwrap_err();
        assert!(matches!(error, Error::OutOfMemory { needed, .. } if needed == size), "{error}");
        assert_eq!(device.memory_statistics().bytes_in_use, 256);
    }
    state = [Argument::Donated(load(&device, &fitting).execute(&state, &stream).unwrap().results.remove(0))];
    assert_eq!(contents(state[0].buffer()), counting_from(1));
}

#[test]
fn arguments_that_do_not_suit_are_refused() {
    let device = test_device();
    let stream = device.new_stream().unwrap();
    let program = load(&device, &adding(&device, 1, 256));
    let short = stream.upload(&[0; 3]).unwrap();
    assert!(short.download(&mut [0; 4]).unwrap_err().to_string().contains("3 bytes cannot be copied to 4"));
    for (arguments, cause) in [(vec![], "1 arguments, not 0"), (vec![Argument::Kept(short)], "takes 256 bytes, not 3")]
    {
        let message = program.execute(&arguments, &stream).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn transfers_of_any_size_arrive_whole() {
    let stream = test_device().new_stream().unwrap();
    let sizes = [0, 1, 64 << 10, (64 << 10) + 1, 4 << 20, (50 << 20) + 3];
    let pattern = |size: usize| (0..251).map(|at| (at + size) as u8).collect::<Vec<_>>().repeat(size / 251 + 1);
    let buffers = sizes.map(|size| stream.copy(&stream.upload(&pattern(size)[..size]).unwrap()).unwrap());
    for (size, buffer) in sizes.into_iter().zip(buffers) {
        assert!(contents(&buffer) == pattern(size)[..size], "{size} bytes changed");
    }
}

#[test]
fn a_buffer_passes_between_streams_in_order() {
    let device = test_device();
    let streams = [(); 3].map(|()| device.new_stream().unwrap());
    let program = load(&device, &adding_one_in_place(&device));
    let first = streams[0].upload(&counting_from(0)).unwrap();
    let last = (0..60).fold(first, |state, step| run(&program, Argument::Donated(state), &streams[step % 3]));
    assert_eq!(contents(&last), counting_from(60));
}

#[test]
fn adopted_memory_is_read_in_place_and_given_back_after_its_last_use() {
    let device = test_device();
    let stream = device.new_stream().unwrap();
    let lent = stream.upload(&counting_from(5)).unwrap();
    let memory = DeviceBuffer { address: lent.address(), size: lent.size() };
    let owner = Arc::new(lent);
    // SAFETY: the owner keeps the memory, which this stream filled.
    let adopted = unsafe { stream.adopt(memory, Box::new(owner.clone())) }.unwrap();
    assert_eq!(adopted.address(), memory.address);
    let result = run(&load(&device, &adding_one_in_place(&device)), Argument::Donated(adopted), &stream);
    assert_eq!([contents(&result), contents(&owner)], [counting_from(6), counting_from(5)]);
    stream.synchronize().unwrap();
    assert_eq!(Arc::strong_count(&owner), 1);
}

#[test]
fn callbacks_are_called_once_their_work_has_ended() {
    let device = test_device();
    let stream = device.new_stream().unwrap();
    let program = load(&device, &adding(&device, 6, 256));
    let arguments = [Argument::Kept(stream.upload(&counting_from(0)).unwrap())];
    let (sender, receiver) = mpsc::channel();
    for _ in 0..100 {
        let done = program.execute(&arguments, &stream).unwrap().done;
        let (sender, event) = (sender.clone(), done.clone());
        done.on_completion(move |outcome| sender.send(outcome.is_ok() && event.query().is_some()).unwrap());
    }
    drop(sender);
    assert_eq!(Vec::from_iter(receiver), [true; 100]);

    let calls = Arc::new(AtomicUsize::new(0));
    let counter = calls.clone();
    arguments[0].buffer().ready().on_completion(move |_| _ = counter.fetch_add(1, Ordering::Relaxed));
    assert_eq!(calls.load(Ordering::Relaxed), 1);
}

#[test]
fn a_failed_run_fails_what_uses_its_results_and_nothing_else() {
    let device = test_device();
    let stream = device.new_stream().unwrap();
    let mut failing = adding(&device, 1, 256);
    failing.thunks = vec![call("fail", failing.signature.arguments[0].slice, failing.signature.results[0].slice)];
    let sound = load(&device, &adding(&device, 1, 256));
    let argument = stream.upload(&counting_from(0)).unwrap();
    let spoilt = run(&load(&device, &failing), Argument::Kept(argument.clone()), &stream);
    let derived = run(&sound, Argument::Kept(stream.copy(&spoilt).unwrap()), &stream);
    for buffer in [spoilt, derived] {
        let error = buffer.download(&mut counting_from(0)).unwrap_err();
        assert!(matches!(&*error, Error::Handler { target, .. } if target == "fail"), "{error}");
    }
    assert_eq!(contents(&run(&sound, Argument::Kept(argument), &stream)), counting_from(1));
}

/// On a GPU, runs `test` in a process of its own, and says so.
fn has_run_alone(device: &Device, test: &str) -> bool {
    const IS_ALONE: &str = "HLOFUSE_TEST_IS_ALONE";
    let must = is_gpu(device) && env::var_os(IS_ALONE).is_none();
    if must {
        run_again(&[test], &[(IS_ALONE, "1")]);
    }
    must
}

#[test]
fn an_event_carries_a_kernels_fault() {
    let device = test_device();
    // A GPU is of no use to a process after a fault.
    if has_run_alone(&device, "an_event_carries_a_kernels_fault") {
        return;
    }
    let mut program = adding(&device, 1, 256);
    let ThunkKind::Launch(launch) = &mut program.thunks[0].kind else { unreachable!() };
    launch.grid = 1 << 26;
    let stream = device.new_stream().unwrap();
    let arguments = [Argument::Kept(stream.upload(&counting_from(0)).unwrap())];
    let execution = load(&device, &program).execute(&arguments, &stream).unwrap();
    let (sender, receiver) = mpsc::channel();
    execution.done.on_completion(move |outcome| sender.send(outcome).unwrap());
    let downloaded = execution.results[0].download(&mut counting_from(0));
    for outcome in [downloaded, receiver.recv().unwrap(), execution.done.wait(), execution.done.query().unwrap()] {
        let error = outcome.unwrap_err();
        assert!(matches!(*error, Error::Fault(_)) || error.to_string().contains("ILLEGAL_ADDRESS"), "{error}");
    }
}

#[test]
fn all_of_rayons_threads_can_wait_for_runs() {
    let device = test_device();
    let stream = device.new_stream().unwrap();
    let program = load(&device, &one_launch(&device, Kernel::new("increment", WORDS / 4, 0), 4, WORDS.into()));
    let argument = stream.upload(&counting_from(0)).unwrap();
    let results = rayon::broadcast(|_| contents(&run(&program, Argument::Kept(argument.clone()), &stream)));
    assert_eq!(results, vec![counting_from(1); rayon::current_num_threads()]);
}

#[test]
fn eight_threads_load_and_run_at_once() {
    let device = test_device();
    let program = of_every_step(&device);
    let common_program = load(&device, &program);
    let common_stream = device.new_stream().unwrap();
    let work = |thread: u32| {
        let own_stream = device.new_stream().unwrap();
        for round in 0..12 {
            let loaded = if round % 3 == 0 { load(&device, &program) } else { common_program.clone() };
            let stream = if (thread + round).is_multiple_of(2) { &own_stream } else { &common_stream };
            let first = 1000 * thread + round;
            let arguments = [Argument::Kept(stream.upload(&counting_from(first)).unwrap())];
            let results = loaded.execute(&arguments, stream).unwrap().results;
            // Other threads are capturing meanwhile.
            device.synchronize().unwrap();
            check_every_step(&results, first);
        }
    };
    thread::scope(|scope| (0..8).for_each(|thread| drop(scope.spawn(move || work(thread)))));
}

/// Copies, and waits for the whole GPU in its first call.
struct Disturbed {
    wait: fn(&Device),
    device: Device,
    calls: Arc<AtomicUsize>,
}

impl CustomCallHandler for Disturbed {
    fn call(&self, frame: &mut CallFrame<'_>) -> Result<(), HandlerError> {
        if self.calls.fetch_add(1, Ordering::Relaxed) == 0 && frame.stream().is_some() {
            (self.wait)(&self.device);
        }
        frame.copy(frame.call().operands[0].slice, frame.call().results[0].slice)
    }
}

#[test]
fn our_own_wait_spares_a_capture_and_one_that_another_library_spoils_is_made_again() {
    let device = test_device();
    // The foreign wait would race with the captures of other tests.
    if has_run_alone(&device, "our_own_wait_spares_a_capture") {
        return;
    }
    let ours: fn(&Device) = |device| assert!(matches!(device.synchronize(), Err(Error::Capturing)));
    let foreign: fn(&Device) = |_| assert!(cudarc::driver::result::ctx::synchronize().is_err());
    for (wait, captures) in [(ours, 1), (foreign, 2)] {
        let (mut handlers, calls) = (Handlers::default(), Arc::<AtomicUsize>::default());
        handlers.register("copy", Disturbed { wait, device: device.clone(), calls: calls.clone() }).unwrap();
        let program = device.load_shared(&of_every_step(&device), &handlers).unwrap();
        let stream = device.new_stream().unwrap();
        let arguments = [Argument::Kept(stream.upload(&counting_from(0)).unwrap())];
        check_every_step(&program.execute(&arguments, &stream).unwrap().results, 0);
        assert_eq!(calls.load(Ordering::Relaxed), if is_gpu(&device) { captures } else { 1 });
    }
}

/// CUPTI hangs or crashes if two threads work on graphs at once.
#[test]
fn threads_load_loops_and_run_during_and_after_a_measurement() {
    let device = test_device();
    let mut looping = adding_one_in_place(&device);
    let body = std::mem::take(&mut looping.thunks);
    looping.thunks = vec![Thunk::new("loop", ThunkKind::While { control: LoopControl::TripCount(10_001), body })];
    let load_loop = || {
        let results = device.load(&looping).unwrap().call(&[counting_from(0)]).unwrap();
        assert_eq!(results, [counting_from(10_001)]);
    };
    // Two steps are launched one by one, and six as a graph.
    let [run_two, run_six] = [2, 6].map(|steps| {
        let (program, stream) = (load(&device, &adding(&device, steps, 256)), device.new_stream().unwrap());
        move || {
            let result = run(&program, Argument::Kept(stream.upload(&counting_from(0)).unwrap()), &stream);
            assert_eq!(contents(&result), counting_from(steps as u32));
        }
    });
    let measure = || {
        let mut executable = device.load(&adding(&device, 2, 256)).unwrap();
        executable.set_argument(0, &counting_from(0)).unwrap();
        assert!(executable.measure().unwrap().device_us > 0.0);
        (0..if is_gpu(&device) { 8 } else { 0 }).for_each(|_| load_loop());
    };
    let (is_over, others) =
        (&AtomicBool::new(false), [&load_loop as &(dyn Fn() + Sync), &load_loop, &run_two, &run_six]);
    thread::scope(|scope| {
        for other in others {
            scope.spawn(move || {
                while !is_over.load(Ordering::Relaxed) {
                    other();
                }
            });
        }
        let measured = scope.spawn(measure).join();
        is_over.store(true, Ordering::Relaxed);
        measured.unwrap();
    });
}
