//! Picks a layout for each class: the cheapest of a few candidates, for the largest class first and then outwards.

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

use super::classes::{Class, Edge, Graph, STREAMED_SHARE, Site};
use super::cost::{Model, fills_sectors, is_coalesced, short_axes};
use crate::layout::{Bases, Bits, LANE_BITS, Layout, MAX_THREAD_BITS, bits_of, union};

type Set<T> = IndexSet<T, FxBuildHasher>;

/// How many lane bits may follow memory before other wishes count: a warp, or enough for a line or two sectors.
const COALESCED_LANES: [usize; 4] = [5, 4, 3, 2];

/// A way to hand out index bits to threads.
#[derive(Clone, Copy)]
struct Recipe<'a> {
    /// The bases that a neighbour dictates.
    given: Bases,
    /// All bits that may be handed out, the nearest in memory first.
    order: &'a [u32],
    /// This many leading bits stay in registers.
    vector: usize,
    /// After this many thread bits, those of `avoided` come last.
    coalesced: usize,
    avoided: u32,
}

impl Recipe<'_> {
    fn layout(&self, index_bits: u32, thread_bits: usize) -> Layout {
        let mut threads = self.given;
        let mut rest: Bits = self.order.iter().copied().skip(self.vector).collect();
        for (bit, basis) in threads[..thread_bits].iter_mut().enumerate().filter(|(_, basis)| **basis == 0) {
            let preferred = rest.iter().position(|next| bit < self.coalesced || next & self.avoided == 0);
            if !rest.is_empty() {
                *basis = rest.remove(preferred.unwrap_or(0));
            }
        }
        Layout::new(index_bits, threads)
    }

    /// Adds this recipe's layouts for each vector width up to its own, and for each way to avoid bits.
    fn vary(self, avoided: &Set<u32>, index_bits: u32, model: &Model, layouts: &mut Set<Layout>) {
        for vector in (0..=self.vector).rev() {
            layouts.insert(Recipe { vector, ..self }.layout(index_bits, model.thread_bits));
            for (&avoided, coalesced) in avoided.iter().flat_map(|bits| COALESCED_LANES.map(|lanes| (bits, lanes))) {
                layouts.insert(Recipe { vector, coalesced, avoided, ..self }.layout(index_bits, model.thread_bits));
            }
        }
    }
}

fn recipe(order: &[u32], vector: usize) -> Recipe<'_> {
    Recipe { given: [0; MAX_THREAD_BITS], order, vector, coalesced: LANE_BITS, avoided: 0 }
}

/// The first of the cheapest.
fn cheapest(candidates: impl IntoIterator<Item = (Layout, f64)>) -> (Layout, f64) {
    candidates.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).expect("there is always a candidate")
}

/// The layout in which to make an access for a class that has `layout`, and the cost of one run. A fixed layout is
/// an accumulator's, whose conversion takes much shared memory, so it is kept unless it wastes bandwidth.
pub(super) fn access(site: &Site, layout: &Layout, is_fixed: bool, model: &Model) -> (Layout, f64) {
    let direct = (*layout, model.access(site, layout));
    let bytes = [site.pattern.element_bytes];
    let is_good_enough = match is_fixed {
        true => fills_sectors(&site.pattern, layout) || (!site.writes && site.share < STREAMED_SHARE),
        false => !site.writes && is_coalesced(&site.pattern, layout),
    };
    if !site.is_movable || is_good_enough {
        return direct;
    }
    // Bits that both layouts keep in registers make the accesses to shared memory wide.
    let mut order = site.pattern.order();
    // Every element stays in its block of a cluster.
    let given: Bases = std::array::from_fn(|bit| if bit < model.local_bits { 0 } else { layout.threads[bit] });
    order.retain(|bit| !given.contains(bit));
    let vectors = [site.pattern.vector.len(), 0];
    let own = vectors.into_iter().flat_map(|vector| [5, 3].map(|coalesced| (vector, coalesced))).map(
        |(vector, coalesced)| {
            let recipe = Recipe { given, coalesced, avoided: layout.registers, ..recipe(&order, vector) };
            let own = recipe.layout(layout.index_bits(), model.local_bits);
            (own, model.access(site, &own) + model.exchange(&own, layout, &bytes))
        },
    );
    cheapest([direct].into_iter().chain(own))
}

/// The layout of each class.
pub(super) fn choose(graph: &Graph, model: &Model) -> Vec<Layout> {
    let given = |class: &Class| class.fixed.or((class.index_bits == 0).then_some(Layout::SCALAR));
    let chooser = Chooser { graph, model, chosen: graph.classes.iter().map(given).collect() };
    let most_bits = graph.classes.iter().map(|class| class.index_bits).max();
    let largest = graph.classes.iter().filter(|class| Some(class.index_bits) == most_bits).count();
    let Some(first) = chooser.next().filter(|_| model.local_bits < model.thread_bits && largest > 1) else {
        return chooser.complete();
    };
    // How the first class is spread over a cluster can cost its equals dearly, so each way is followed to the end.
    let mut starts = Vec::from_iter(chooser.priced(first));
    starts.sort_by(|a, b| a.1.total_cmp(&b.1));
    let mut spreads = Set::default();
    starts.retain(|(layout, _)| spreads.insert(layout.threads[model.local_bits..].to_vec()));
    let outcomes = starts.into_iter().map(|(layout, _)| {
        let mut chooser = chooser.clone();
        chooser.chosen[first] = Some(layout);
        let layouts = chooser.clone().complete();
        (chooser.total(&layouts), layouts)
    });
    outcomes.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there is always a candidate").1
}

#[derive(Clone)]
struct Chooser<'a> {
    graph: &'a Graph,
    model: &'a Model,
    chosen: Vec<Option<Layout>>,
}

impl Chooser<'_> {
    /// The largest open class, among those beside a chosen one if there are any.
    fn next(&self) -> Option<usize> {
        let classes = &self.graph.classes;
        let is_settled = |class: usize| {
            self.chosen[class].is_some() && (classes[class].index_bits > 0 || classes[class].fixed.is_some())
        };
        let is_adjacent = |class: usize| {
            let mut edges = classes[class].edges.iter().map(|&edge| &self.graph.edges[edge]);
            edges.any(|edge| is_settled(edge.large) || (is_settled(edge.small) && classes[edge.small].fixed.is_none()))
        };
        let open = (0..classes.len()).rev().filter(|&class| self.chosen[class].is_none());
        open.max_by_key(|&class| (is_adjacent(class), classes[class].index_bits))
    }

    fn complete(mut self) -> Vec<Layout> {
        while let Some(class) = self.next() {
            self.chosen[class] = Some(cheapest(self.priced(class)).0);
        }
        self.chosen.into_iter().flatten().collect()
    }

    fn priced(&self, class: usize) -> impl Iterator<Item = (Layout, f64)> {
        self.candidates(class).into_iter().map(move |layout| (layout, self.cost(class, &layout)))
    }

    fn total(&self, layouts: &[Layout]) -> f64 {
        let own = self.graph.classes.iter().zip(layouts).map(|(class, layout)| self.own_cost(class, layout));
        let edges = self.graph.edges.iter().map(|it| self.model.edge(it, &layouts[it.large], &layouts[it.small]));
        own.chain(edges).sum()
    }

    fn candidates(&self, index: usize) -> Set<Layout> {
        let class = &self.graph.classes[index];
        let all = (1 << class.index_bits) - 1;
        let edges = || class.edges.iter().map(|&edge| &self.graph.edges[edge]);
        let below = || edges().filter(|edge| edge.large == index);

        let mut orders: Set<(Bits, usize)> =
            class.sites.iter().map(|site| (site.pattern.order(), site.pattern.vector.len())).collect();
        if orders.is_empty() {
            for edge in below() {
                for site in &self.graph.classes[edge.small].sites {
                    let lifted = site.pattern.order().into_iter().map(|bit| edge.map.source(bit));
                    orders.insert((lifted.chain(bits_of(edge.map.dropped())).collect(), site.pattern.vector.len()));
                }
            }
            orders.insert((bits_of(all).collect(), 0));
        }

        // Reduced axes are cheaper within a warp, and registers past the array's end cost nothing.
        let reduced =
            below().filter(|edge| edge.combiner.is_some()).flat_map(|edge| [self.reduced(edge), edge.map.dropped()]);
        let overhangs = class.sites.iter().flat_map(|site| &site.pattern.overhangs).map(|&(axis, _)| axis);
        let avoided: Set<u32> = reduced.chain(overhangs).collect();

        let above = edges().filter(|edge| edge.small == index);
        let mut layouts: Set<Layout> =
            above.filter_map(|edge| Some(edge.map.project(&self.chosen[edge.large]?))).collect();
        for (order, vector) in &orders {
            for (edge, small) in below().filter_map(|edge| Some((edge, self.chosen[edge.small]?))) {
                let given = small.threads.map(|basis| edge.map.source(basis));
                let order: Bits = order.iter().copied().filter(|bit| bit & edge.map.dropped() != 0).collect();
                Recipe { given, ..recipe(&order, *vector) }.vary(&avoided, class.index_bits, self.model, &mut layouts);
            }
            recipe(order, *vector).vary(&avoided, class.index_bits, self.model, &mut layouts);
            // Lanes along a short axis would idle past its end.
            let whole = |(avoided, _)| Recipe { coalesced: 0, avoided, ..recipe(order, 0) };
            layouts.extend(short_axes(class).map(|axis| whole(axis).layout(class.index_bits, self.model.thread_bits)));
        }
        layouts
    }

    /// The bits that a reduction drops, with those that the next one drops.
    fn reduced(&self, edge: &Edge) -> u32 {
        let next = self.graph.classes[edge.small].edges.iter().map(|&next| &self.graph.edges[next]);
        let next = next.filter(|next| next.large == edge.small && next.combiner.is_some());
        let lifted: Bits = next.flat_map(|next| bits_of(next.map.dropped())).map(|bit| edge.map.source(bit)).collect();
        edge.map.dropped() | union(&lifted)
    }

    /// The cost of the class, and of its edges as far as can be told: a smaller neighbour that has no layout yet is
    /// taken to follow this one.
    fn cost(&self, index: usize, layout: &Layout) -> f64 {
        let class = &self.graph.classes[index];
        let mut followers = Set::default();
        let mut total = self.own_cost(class, layout);
        for edge in class.edges.iter().map(|&edge| &self.graph.edges[edge]) {
            if edge.large != index {
                total += self.chosen[edge.large].map_or(0.0, |large| self.model.edge(edge, &large, layout));
                continue;
            }
            let small = self.chosen[edge.small].unwrap_or_else(|| edge.map.project(layout));
            total += self.model.edge(edge, layout, &small);
            if self.chosen[edge.small].is_none() && edge.small != index && followers.insert(edge.small) {
                total += self.own_cost(&self.graph.classes[edge.small], &small);
            }
        }
        total
    }

    fn own_cost(&self, class: &Class, layout: &Layout) -> f64 {
        let accesses = class.sites.iter().map(|site| site.trips * access(site, layout, false, self.model).1);
        let saved = class.instructions * (1.0 - self.model.live(class, layout));
        accesses.sum::<f64>() + self.model.arithmetic(class.work - saved, layout)
    }
}
