//! Building a CUDA graph node by node, and patching the addresses in it.
//!
//! Kernels, copies and fills are explicit nodes. Only what a library or a handler queues is captured, one call at a
//! time, into a child graph. So a capture is short.

use std::ptr;

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUgraph, CUgraphConditionalNodeType as NodeType, CUgraphNode, CUmemorytype};

use super::capture::Capturer;
use super::conditional::{Control, Decision, HANDLES_PER_SELECTION, Handle};
use super::driver::{During, Owned};
use super::function::Start;
use super::plan::{Plan, Work};
use super::run::Run;
use super::step::Step;
use crate::Error;
use crate::backend::Backend;
use crate::program::{BranchSelector, BufferSlice, FillPattern};

/// `CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC`: every block of the earlier kernel has ended, or allowed the next to start.
const PROGRAMMATIC_PORT: u8 = 1;

/// A plan, instantiated for one set of addresses at a time.
pub(super) struct Graph {
    executable: Owned<sys::CUgraphExec>,
    /// Its nodes name those of the executable graph.
    _template: Owned<sys::CUgraph>,
    /// One for each item.
    nodes: Vec<Node>,
    addresses: Vec<u64>,
    capturer: Capturer,
    /// Of the counted loops. The launches of one graph never overlap, so they can share these.
    _counters: Vec<Owned<sys::CUdeviceptr>>,
}

enum Node {
    Explicit(CUgraphNode),
    Captured(CUgraphNode),
    Control { last: CUgraphNode, decisions: Vec<(CUgraphNode, Decision)>, bodies: Vec<Vec<Node>> },
}

// SAFETY: a node belongs to a graph, not to a thread.
unsafe impl Send for Node {}

impl Node {
    /// What later nodes follow.
    fn raw(&self) -> CUgraphNode {
        let (Self::Explicit(raw) | Self::Captured(raw) | Self::Control { last: raw, .. }) = *self;
        raw
    }
}

/// Adds nodes to live graphs.
struct Builder<'a> {
    run: &'a Run<'a>,
    capturer: Capturer,
    counters: Vec<Owned<sys::CUdeviceptr>>,
}

impl Builder<'_> {
    fn fill(&mut self, graph: CUgraph, plan: &Plan) -> Result<Vec<Node>, Error> {
        let mut nodes: Vec<Node> = Vec::with_capacity(plan.items.len());
        for item in &plan.items {
            let after = Vec::from_iter(item.after.iter().map(|&index| nodes[index].raw()));
            nodes.push(match &item.work {
                Work::Step(step) if item.is_early => {
                    let node = add_node(graph, &[], step, self.run, &mut self.capturer)?;
                    add_programmatic_edge(graph, after[0], node.raw())?;
                    node
                }
                Work::Step(step) => add_node(graph, &after, step, self.run, &mut self.capturer)?,
                Work::Control(control) => self.control(graph, &after, control)?,
            });
        }
        Ok(nodes)
    }

    fn control(&mut self, graph: CUgraph, after: &[CUgraphNode], control: &Control<Plan>) -> Result<Node, Error> {
        let gpu = &*self.run.loaded.gpu;
        // SAFETY: the graph is live, and a plan has control flow only if the driver has conditional nodes.
        let new_handle = || unsafe { Handle::new(gpu, graph) };
        let (handle, [first, next], body) = match *control {
            Control::While { predicate: selector, ref body } => {
                let handle = new_handle()?;
                (handle, [(); 2].map(|()| Decision::Select { selector, last: 1, handles: vec![(0, handle)] }), body)
            }
            Control::Repeat { count, ref body } => {
                let (handle, counter) = (new_handle()?, self.counters.push_mut(gpu.allocate_lasting(8)?).get());
                (handle, [Some(count), None].map(|start| Decision::Count { counter, start, handle }), body)
            }
            Control::Case { selector, last, ref branches } => {
                let (BranchSelector::Predicate(selector) | BranchSelector::Index(selector)) = selector;
                let handles = branches.iter().map(|&(index, _)| Ok((index, new_handle()?)));
                let handles = handles.collect::<Result<Vec<_>, Error>>()?;
                // A branch may overwrite the selector, so every handle is set before any runs.
                let (mut after, mut decisions, mut bodies) = (after.to_vec(), Vec::new(), Vec::new());
                for handles in handles.chunks(HANDLES_PER_SELECTION) {
                    let decision = Decision::Select { selector, last, handles: handles.into() };
                    after = vec![decisions.push_mut(self.decide(graph, &after, decision)?).0];
                }
                let mut last = after[0];
                for ((_, handle), (_, branch)) in handles.iter().zip(branches) {
                    // SAFETY: the handle and the earlier node are of this graph.
                    let (node, inside) =
                        unsafe { handle.add_node(gpu, (graph, last), NodeType::CU_GRAPH_COND_TYPE_IF) }?;
                    bodies.push(self.fill(inside, branch)?);
                    last = node;
                }
                return Ok(Node::Control { last, decisions, bodies });
            }
        };
        let first = self.decide(graph, after, first)?;
        // SAFETY: the handle and the earlier node are of this graph.
        let (last, inside) = unsafe { handle.add_node(gpu, (graph, first.0), NodeType::CU_GRAPH_COND_TYPE_WHILE) }?;
        let nodes = self.fill(inside, body)?;
        let ends = Vec::from_iter(body.last_items().into_iter().map(|index| nodes[index].raw()));
        Ok(Node::Control { last, decisions: vec![first, self.decide(inside, &ends, next)?], bodies: vec![nodes] })
    }

    fn decide(&self, graph: CUgraph, after: &[CUgraphNode], what: Decision) -> Result<(CUgraphNode, Decision), Error> {
        let (function, parameters) = what.launch(&self.run.loaded.gpu, self.run.addresses())?;
        let earlier = if after.is_empty() { ptr::null() } else { after.as_ptr() };
        let mut node = ptr::null_mut();
        // SAFETY: the graph is live and has the earlier nodes, and the driver copies the parameters.
        let add = |of: &_| unsafe { sys::cuGraphAddKernelNode_v2(&mut node, graph, earlier, after.len(), of) };
        function.as_node(1, &parameters, add).during("put the test of a loop or a branch into a graph")?;
        Ok((node, what))
    }
}

impl Graph {
    /// A graph that holds the addresses of `run`.
    pub(super) fn build(plan: &Plan, run: &Run) -> Result<Self, Error> {
        let gpu = &run.loaded.gpu;
        let mut template = ptr::null_mut();
        // SAFETY: the pointer is valid.
        unsafe { sys::cuGraphCreate(&mut template, 0) }.result().during("start a graph")?;
        // SAFETY: the graph was just made.
        let template = unsafe { Owned::new(gpu.context, template, result::graph::destroy) };

        let mut builder = Builder { run, capturer: Capturer::default(), counters: Vec::new() };
        let nodes = builder.fill(template.get(), plan)?;

        let mut executable = ptr::null_mut();
        // SAFETY: the graph is live.
        gpu.making_room(|| unsafe { sys::cuGraphInstantiateWithFlags(&mut executable, template.get(), 0) }.result())
            .during("instantiate a graph")?;
        // SAFETY: the executable graph was just made. If it is destroyed early, the driver keeps it for its launches.
        let executable = unsafe { Owned::new(gpu.context, executable, result::graph::exec_destroy) };
        let (Builder { capturer, counters, .. }, addresses) = (builder, run.addresses().into());
        Ok(Self { executable, _template: template, nodes, addresses, capturer, _counters: counters })
    }

    /// How many of the plan's allocations are elsewhere than the graph has them.
    pub(super) fn moved_allocations(&self, plan: &Plan, addresses: &[u64]) -> usize {
        plan.allocations.iter().filter(|&&id| self.addresses[id] != addresses[id]).count()
    }

    /// The graph with the addresses of `run`, and how many nodes that changed.
    pub(super) fn patched(mut self, plan: &Plan, run: &Run) -> Result<(Self, u64), Error> {
        let nodes = std::mem::take(&mut self.nodes);
        let count = self.patch(plan, &nodes, run)?;
        self.nodes = nodes;
        self.addresses.copy_from_slice(run.addresses());
        Ok((self, count))
    }

    fn patch(&mut self, plan: &Plan, nodes: &[Node], run: &Run) -> Result<u64, Error> {
        let mut count = 0;
        for (item, node) in plan.items.iter().zip(nodes) {
            if item.allocations.iter().all(|&id| self.addresses[id] == run.addresses()[id]) {
                continue;
            }
            match (&item.work, node) {
                (Work::Control(control), Node::Control { decisions, bodies, .. }) => {
                    for (node, decision) in decisions {
                        let (function, parameters) = decision.launch(&run.loaded.gpu, run.addresses())?;
                        // SAFETY: the node was made of this decision, in the template of the executable graph.
                        let set = |to: &_| unsafe {
                            sys::cuGraphExecKernelNodeSetParams_v2(self.executable.get(), *node, to)
                        };
                        function.as_node(1, &parameters, set).during("patch a graph")?;
                    }
                    count += decisions.len() as u64;
                    for (body, nodes) in control.bodies().into_iter().zip(bodies) {
                        count += self.patch(body, nodes, run)?;
                    }
                }
                // NCCL frees what a captured call needs with the graph that it was captured into.
                (Work::Step(Step::Collective { .. }), _) => {
                    return Err(Error::system("patch a graph", "the buffers of a collective have moved"));
                }
                (Work::Step(step), _) => {
                    patch_node(&self.executable, node, step, run, &mut self.capturer)?;
                    count += 1;
                }
                (Work::Control(_), _) => unreachable!("each node was made of its item"),
            }
        }
        Ok(count)
    }

    /// Queues it on the stream of `run`, whose addresses it holds.
    pub(super) fn launch(&self, run: &Run) -> Result<(), Error> {
        // SAFETY: the run promises that the stream and all that the graph refers to are live.
        let launch = || unsafe { result::graph::launch(self.executable.get(), run.raw_stream()) };
        run.loaded.gpu.making_room(launch).during("launch a graph")
    }
}

fn add_node(
    graph: CUgraph,
    after: &[CUgraphNode],
    step: &Step,
    run: &Run,
    capturer: &mut Capturer,
) -> Result<Node, Error> {
    let context = run.loaded.gpu.context.raw();
    let earlier = if after.is_empty() { ptr::null() } else { after.as_ptr() };
    let mut node = ptr::null_mut();
    // SAFETY: the graph is live and has the earlier nodes, and the driver copies the parameters.
    let is_added = unsafe {
        match *step {
            Step::Launch(ref launch) => {
                let start = if launch.is_cooperative { Start::Cooperative } else { Start::AfterOthers };
                let add = |of: &_| sys::cuGraphAddKernelNode_v2(&mut node, graph, earlier, after.len(), of);
                let action = format_args!("put `{}` into a graph", launch.name);
                launch.function.as_node(launch.grid, &launch.parameters(run.addresses())?, add).during(action)?;
                let set = |it: &sys::CUlaunchAttribute| sys::cuGraphKernelNodeSetAttribute(node, it.id, &it.value);
                launch.function.attributes(start).iter().try_for_each(|it| set(it).result()).during(action)?;
                true
            }
            Step::Copy { source, destination } => {
                let copy = copy_parameters(source, destination, run);
                sys::cuGraphAddMemcpyNode(&mut node, graph, earlier, after.len(), &copy, context).result().is_ok()
            }
            Step::Fill { destination, pattern } => {
                let fill = fill_parameters(destination, pattern, run);
                sys::cuGraphAddMemsetNode(&mut node, graph, earlier, after.len(), &fill, context).result().is_ok()
            }
            Step::Gemm { .. } | Step::Call { .. } | Step::Collective { .. } => false,
        }
    };
    if is_added {
        return Ok(Node::Explicit(node));
    }
    // Some drivers take a copy or a fill of a pool's memory, which is of no context, only through a capture.
    let child = capturer.capture(step, run)?;
    // SAFETY: both graphs are live, and the driver clones the child.
    unsafe { sys::cuGraphAddChildGraphNode(&mut node, graph, earlier, after.len(), child.get()) }
        .result()
        .during("put a call into a graph")?;
    Ok(Node::Captured(node))
}

fn add_programmatic_edge(graph: CUgraph, from: CUgraphNode, to: CUgraphNode) -> Result<(), Error> {
    let type_ = sys::CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC as u8;
    let edge = sys::CUgraphEdgeData { from_port: PROGRAMMATIC_PORT, to_port: 0, type_, reserved: [0; _] };
    // SAFETY: both are kernel nodes of the graph, and a plan has such edges only if the driver has this call.
    unsafe { sys::cuGraphAddDependencies_v2(graph, &from, &to, &edge, 1) }
        .result()
        .during("let a kernel of a graph start early")
}

fn patch_node(
    executable: &Owned<sys::CUgraphExec>,
    node: &Node,
    step: &Step,
    run: &Run,
    capturer: &mut Capturer,
) -> Result<(), Error> {
    let context = run.loaded.gpu.context.raw();
    let executable = executable.get();
    // SAFETY: the node was made of this step, in the template of the executable graph. Its attributes stay.
    let status: Result<(), DriverError> = unsafe {
        match (node, step) {
            (&Node::Explicit(node), Step::Launch(launch)) => {
                let set = |to: &_| sys::cuGraphExecKernelNodeSetParams_v2(executable, node, to);
                launch.function.as_node(launch.grid, &launch.parameters(run.addresses())?, set)
            }
            (&Node::Explicit(node), &Step::Copy { source, destination }) => {
                let copy = copy_parameters(source, destination, run);
                sys::cuGraphExecMemcpyNodeSetParams(executable, node, &copy, context).result()
            }
            (&Node::Explicit(node), &Step::Fill { destination, pattern }) => {
                let fill = fill_parameters(destination, pattern, run);
                sys::cuGraphExecMemsetNodeSetParams(executable, node, &fill, context).result()
            }
            _ => {
                let child = capturer.capture(step, run)?;
                sys::cuGraphExecChildGraphNodeSetParams(executable, node.raw(), child.get()).result()
            }
        }
    };
    status.during("patch a graph")
}

fn copy_parameters(source: BufferSlice, destination: BufferSlice, run: &Run) -> sys::CUDA_MEMCPY3D {
    sys::CUDA_MEMCPY3D {
        srcXInBytes: 0,
        srcY: 0,
        srcZ: 0,
        srcLOD: 0,
        srcMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
        srcHost: ptr::null(),
        srcDevice: run.device_address(source),
        srcArray: ptr::null_mut(),
        reserved0: ptr::null_mut(),
        srcPitch: 0,
        srcHeight: 0,
        dstXInBytes: 0,
        dstY: 0,
        dstZ: 0,
        dstLOD: 0,
        dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
        dstHost: ptr::null_mut(),
        dstDevice: run.device_address(destination),
        dstArray: ptr::null_mut(),
        reserved1: ptr::null_mut(),
        dstPitch: 0,
        dstHeight: 0,
        WidthInBytes: source.size as usize,
        Height: 1,
        Depth: 1,
    }
}

fn fill_parameters(destination: BufferSlice, pattern: FillPattern, run: &Run) -> sys::CUDA_MEMSET_NODE_PARAMS {
    let (value, element_bytes) = match pattern {
        FillPattern::U8(value) => (value.into(), 1),
        FillPattern::U16(value) => (value.into(), 2),
        FillPattern::U32(value) => (value, 4),
    };
    sys::CUDA_MEMSET_NODE_PARAMS {
        dst: run.device_address(destination),
        pitch: 0,
        value,
        elementSize: element_bytes,
        width: (destination.size / u64::from(element_bytes)) as usize,
        height: 1,
    }
}
